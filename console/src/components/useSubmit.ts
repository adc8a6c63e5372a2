import { type SyntheticEvent, useState } from "react";

import { FormValues } from "../text/formValues";
import { messageOf } from "./Notice";
import { toast } from "./Toasts";

/** Runs a form's work, one submission at a time, and keeps its error. */
export function useSubmit(work: (values: FormValues, form: HTMLFormElement) => Promise<unknown>) {
  const [busy, setBusy] = useState(false);
  const [error, setError] = useState<string>();

  async function run(form: HTMLFormElement) {
    setBusy(true);
    setError(undefined);
    try {
      await work(new FormValues(form), form);
    } catch (cause) {
      // The form may have been closed meanwhile.
      if (form.isConnected) setError(messageOf(cause));
      else toast(messageOf(cause), "bad");
    } finally {
      setBusy(false);
    }
  }

  function submit(event: SyntheticEvent<HTMLFormElement>) {
    event.preventDefault();
    if (!busy) void run(event.currentTarget);
  }

  return { submit, busy, error };
}
