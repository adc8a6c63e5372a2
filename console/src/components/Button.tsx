import { Check, Copy, LoaderCircle, type LucideIcon } from "lucide-react";
import { type ComponentProps, useState } from "react";

import { messageOf } from "./Notice";
import { toast } from "./Toasts";

interface Props extends Omit<ComponentProps<"button">, "onClick" | "disabled"> {
  look?: "primary" | "danger" | "destroy" | "quiet";
  icon?: LucideIcon;
  /** The name of a button that shows only its icon. */
  label?: string;
  /** Why it cannot be used. It then keeps its focus, and says this when it is pressed. */
  refusal?: string | undefined;
  busy?: boolean;
  /** While a promise that it returns is open, the button is busy. A rejection is shown. */
  onClick?: () => unknown;
}

export function Button(props: Props) {
  const { look, icon, label, refusal, busy, onClick, children, className, ...rest } = props;
  const [working, setWorking] = useState(false);
  const isBusy = working || busy === true;
  const Icon = isBusy ? LoaderCircle : icon;

  async function run() {
    try {
      const result = onClick?.();
      if (result instanceof Promise) {
        setWorking(true);
        await result;
      }
    } catch (error) {
      toast(messageOf(error), "bad");
    } finally {
      setWorking(false);
    }
  }

  return (
    <button
      type="button"
      className={["button", look, !children && "icon", className].filter(Boolean).join(" ")}
      aria-label={label}
      aria-disabled={isBusy || refusal !== undefined}
      title={refusal ?? label}
      onClick={(event) => {
        if (refusal !== undefined) toast(refusal, "info");
        if (isBusy || refusal !== undefined) event.preventDefault();
        else void run();
      }}
      {...rest}
    >
      {Icon && <Icon className={isBusy ? "spin" : ""} />}
      {children}
    </button>
  );
}

/** Copies text. Browsers give the clipboard only to HTTPS and localhost, so elsewhere it is absent. */
export function CopyButton({ text, label }: { text: string; label: string }) {
  const [copied, setCopied] = useState(false);
  if (!isSecureContext) return null;
  return (
    <Button
      look="quiet"
      icon={copied ? Check : Copy}
      label={label}
      onBlur={() => {
        setCopied(false);
      }}
      onClick={async () => {
        await navigator.clipboard.writeText(text);
        setCopied(true);
      }}
    />
  );
}
