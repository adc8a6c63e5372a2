import {
  type ReactNode,
  createContext,
  use,
  useId,
  useLayoutEffect,
  useRef,
  useState,
} from "react";
import { useLocation } from "wouter";

import type { FormValues } from "../text/formValues";
import { Button } from "./Button";
import { Notice } from "./Notice";
import { useSubmit } from "./useSubmit";

interface DialogProps {
  title: string;
  /** Without it, the dialog cannot be dismissed. */
  onClose?: () => void;
  narrow?: boolean;
  children: ReactNode;
}

/** A modal dialog. The browser keeps the focus inside it, and gives it back afterwards. */
export function Dialog({ title, onClose, narrow, children }: DialogProps) {
  const ref = useRef<HTMLDialogElement>(null);
  const titleId = useId();
  useLayoutEffect(() => {
    const dialog = ref.current;
    dialog?.showModal();
    return () => dialog?.close();
  }, []);
  return (
    <dialog
      ref={ref}
      className={narrow ? "narrow" : undefined}
      aria-labelledby={titleId}
      onClose={(event) => {
        if (onClose) onClose();
        else event.currentTarget.showModal();
      }}
    >
      <h2 id={titleId}>{title}</h2>
      {children}
    </dialog>
  );
}

const OpenDialog = createContext<(dialog: ReactNode) => void>(() => undefined);
const CloseDialog = createContext<() => void>(() => undefined);

/** Holds the open dialog above the screens, so that it outlasts the row that opened it. */
export function DialogHost({ children }: { children: ReactNode }) {
  const [path] = useLocation();
  const [open, setOpen] = useState<{ dialog: ReactNode; key: number }>();
  const [shownPath, setShownPath] = useState(path);
  if (shownPath !== path) {
    setShownPath(path);
    setOpen(undefined);
  }
  const show = (dialog: ReactNode) => {
    setOpen({ dialog, key: performance.now() });
  };
  // Work that ends late must close only its own dialog.
  const close = () => {
    setOpen((current) => (current === open ? undefined : current));
  };
  return (
    <OpenDialog value={show}>
      {children}
      <CloseDialog key={open?.key} value={close}>
        {open?.dialog}
      </CloseDialog>
    </OpenDialog>
  );
}

export function useOpenDialog(): (dialog: ReactNode) => void {
  return use(OpenDialog);
}

interface FormDialogProps {
  title: string;
  /** The words on the button that submits. */
  action: string;
  destroys?: boolean;
  /**
   * The dialog closes when this succeeds. Otherwise it shows the error, and keeps its fields. It
   * may resolve to a function that leads on to another view.
   */
  onSubmit: (values: FormValues) => Promise<unknown>;
  /** For a dialog that only informs. */
  withoutCancel?: boolean;
  children: ReactNode;
}

/** A form or a confirmation, for `useOpenDialog`. With no field, Cancel has the first focus. */
export function FormDialog(props: FormDialogProps) {
  const close = use(CloseDialog);
  const { submit, busy, error } = useSubmit(async (values, form) => {
    const result = await props.onSubmit(values);
    // Whoever closed it meanwhile is not taken from where they are now.
    if (typeof result === "function" && form.isConnected) (result as () => void)();
    close();
  });
  return (
    <Dialog title={props.title} onClose={close}>
      <form onSubmit={submit}>
        <div className="dialog-body stack">{props.children}</div>
        <div className="dialog-foot stack">
          {error && <Notice tone="bad">{error}</Notice>}
          <div className="row end">
            {!props.withoutCancel && <Button onClick={close}>{busy ? "Close" : "Cancel"}</Button>}
            <Button type="submit" look={props.destroys ? "destroy" : "primary"} busy={busy}>
              {props.action}
            </Button>
          </div>
        </div>
      </form>
    </Dialog>
  );
}

/** A button that opens a dialog. */
export function DialogButton({
  dialog,
  ...button
}: Parameters<typeof Button>[0] & { dialog: ReactNode }) {
  const open = useOpenDialog();
  return (
    <Button
      aria-haspopup="dialog"
      {...button}
      onClick={() => {
        open(dialog);
      }}
    />
  );
}
