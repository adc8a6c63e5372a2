import { type LucideIcon, Search } from "lucide-react";
import { type ComponentProps, type ReactNode, useId } from "react";

import { FormValues } from "../text/formValues";

interface Labelled {
  label: string;
  name: string;
  hint?: ReactNode;
  mono?: boolean;
}

// Names, rules and secrets are not prose, and a spelling checker may send them elsewhere.
const VERBATIM = { autoComplete: "off", autoCapitalize: "off", spellCheck: false };

function useField({ label, name, hint, mono }: Labelled) {
  const id = useId();
  const hintId = hint ? `${id}-hint` : undefined;
  return {
    control: { id, name, className: mono ? "input mono" : "input", "aria-describedby": hintId },
    frame: (control: ReactNode) => (
      <div className="field">
        <label htmlFor={id}>{label}</label>
        {control}
        {hint && (
          <p id={hintId} className="muted small">
            {hint}
          </p>
        )}
      </div>
    ),
  };
}

export function TextField({
  label,
  name,
  hint,
  mono = false,
  ...rest
}: Labelled & ComponentProps<"input">) {
  const { control, frame } = useField({ label, name, hint, mono });
  return frame(<input {...VERBATIM} {...control} {...rest} />);
}

export function LinesField({ label, name, hint, ...rest }: Labelled & ComponentProps<"textarea">) {
  const { control, frame } = useField({ label, name, hint, mono: true });
  return frame(<textarea rows={2} {...VERBATIM} {...control} {...rest} />);
}

export function SelectField({ label, name, hint, ...rest }: Labelled & ComponentProps<"select">) {
  const { control, frame } = useField({ label, name, hint });
  return frame(<select {...control} {...rest} />);
}

export function CheckField({
  label,
  hint,
  ...rest
}: Omit<Labelled, "mono"> & ComponentProps<"input">) {
  return (
    <label className="check">
      <input type="checkbox" {...rest} />
      <span>
        {label} {hint && <span className="muted">{hint}</span>}
      </span>
    </label>
  );
}

interface SegmentsProps<T> {
  label: string;
  value: T;
  options: readonly { value: T; name: string; icon?: LucideIcon }[];
  onChange: (value: T) => void;
}

/** A choice of one among a few. */
export function Segments<T extends string>({ label, value, options, onChange }: SegmentsProps<T>) {
  return (
    <div className="segments" role="group" aria-label={label}>
      {options.map(({ value: each, name, icon: Icon }) => (
        <button
          key={each}
          type="button"
          aria-pressed={each === value}
          title={Icon && name}
          onClick={() => {
            onChange(each);
          }}
        >
          {Icon ? <Icon /> : name}
        </button>
      ))}
    </div>
  );
}

interface SearchProps {
  label: string;
  placeholder?: string;
  icon?: LucideIcon;
  /** What is being searched for now. Without it, the box empties after each search. */
  value?: string;
  onSearch: (text: string) => void;
}

/** A box that searches on Enter, and when it is emptied. */
export function SearchBox({
  label,
  placeholder,
  icon: Icon = Search,
  value,
  onSearch,
}: SearchProps) {
  return (
    <form
      className="search"
      onSubmit={(event) => {
        event.preventDefault();
        onSearch(new FormValues(event.currentTarget).text("text"));
        if (value === undefined) event.currentTarget.reset();
      }}
    >
      <Icon />
      <input
        {...VERBATIM}
        ref={(input) => {
          // Follows the address, as after Back, and leaves alone what is being typed.
          if (input && value !== undefined && input.dataset["shown"] !== value) {
            input.value = input.dataset["shown"] = value;
          }
        }}
        className="input"
        type="search"
        name="text"
        aria-label={label}
        placeholder={placeholder ?? label}
        onChange={(event) => {
          if (value && !event.target.value) onSearch("");
        }}
      />
    </form>
  );
}
