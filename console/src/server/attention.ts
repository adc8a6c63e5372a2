/** Whether anyone is looking, which decides how much the page asks of the server. */

import { Store } from "../components/store";

export const shown = new Store(document.visibilityState === "visible");
document.addEventListener("visibilitychange", () =>
  shown.set(document.visibilityState === "visible"),
);

/** Counts the times that someone came back to a page that had slowed down. */
export const returns = new Store(0);

let lastInput = Date.now();
function noteInput() {
  const hadSlowed = pace(0) > 0;
  lastInput = Date.now();
  if (hadSlowed) returns.set(returns.get() + 1);
}
for (const type of ["pointermove", "pointerdown", "keydown", "wheel", "focus"]) {
  addEventListener(type, noteInput, { capture: true, passive: true });
}

/** The time between two polls. Each is an audit entry, so a page that is left alone slows down. */
export function pace(attendedMs: number): number {
  const idleMinutes = (Date.now() - lastInput) / 60_000;
  return Math.max(attendedMs, idleMinutes < 2 ? 0 : idleMinutes < 10 ? 10_000 : 60_000);
}

/** Waits for a time, a change of any of the stores, or the signal, whichever is first. */
export function pause(
  ms: number,
  signal: AbortSignal,
  ...stores: Pick<Store<unknown>, "subscribe">[]
) {
  return new Promise<void>((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      for (const unsubscribe of subscriptions) unsubscribe();
      resolve();
    };
    const timer = Number.isFinite(ms) ? setTimeout(end, ms) : undefined;
    const subscriptions = stores.map((store) => store.subscribe(end));
    signal.addEventListener("abort", end);
    if (signal.aborted) end();
  });
}
