import { X } from "lucide-react";

import { Notice, type Tone } from "./Notice";
import { Store, useStore } from "./store";

interface Toast {
  message: string;
  tone: Tone;
}

const SHOWN_MS = 6000;
// More would cover the page.
const MAX_TOASTS = 3;
const toasts = new Store<Toast[]>([]);

function dismiss(toast: Toast) {
  toasts.set(toasts.get().filter((other) => other !== toast));
}

/** Shows a short message in a corner. An error stays until it is dismissed. */
export function toast(message: string, tone: Tone = "good"): void {
  const added = { message, tone };
  const others = toasts.get().filter((other) => other.message !== message);
  toasts.set([...others, added].slice(-MAX_TOASTS));
  if (tone !== "bad") setTimeout(dismiss, SHOWN_MS, added);
}

export function clearToasts(): void {
  toasts.set([]);
}

export function Toasts() {
  return (
    <div className="toasts" role="status" aria-label="Messages">
      {useStore(toasts).map((each) => (
        <Notice
          key={each.message}
          tone={each.tone}
          action={
            <button
              className="button quiet icon"
              aria-label="Dismiss"
              onClick={() => {
                dismiss(each);
              }}
            >
              <X />
            </button>
          }
        >
          {each.message}
        </Notice>
      ))}
    </div>
  );
}
