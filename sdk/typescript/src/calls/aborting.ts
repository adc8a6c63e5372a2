/** Stops work when a signal aborts or a time passes. */

import { DeadlineExceededError } from "../errors.js";

export type Signal = AbortSignal | undefined;

/** `setTimeout` fires at once for a longer delay. */
const MAX_TIMER_MS = 2 ** 31 - 1;
const listeners = new WeakMap<AbortSignal, Set<() => void>>();

/**
 * Calls `listener` when `signal` aborts, or at once if it has. Returns how to stop listening.
 *
 * All share one event listener, since Node warns of a leak at the eleventh. `AbortSignal.any`
 * cannot be undone, so in Node 20 a long-lived signal would keep a trace of every call.
 */
export function onAbort(signal: Signal, listener: () => void): () => void {
  if (signal?.aborted) listener();
  if (!signal || signal.aborted) return () => undefined;
  const all = listeners.get(signal) ?? new Set();
  if (!listeners.has(signal)) {
    listeners.set(signal, all);
    signal.addEventListener("abort", () => all.forEach((each) => each()), { once: true });
  }
  all.add(listener);
  return () => all.delete(listener);
}

const CLOSED = new Error("the work has ended");

/** A signal that aborts with any of its parents, after a time, or when it is closed. */
export class Scope {
  readonly #controller = new AbortController();
  readonly signal = this.#controller.signal;
  readonly #unlink: (() => void)[] = [];
  #timer: ReturnType<typeof setTimeout> | undefined;

  constructor(...parents: Signal[]) {
    for (const parent of parents) {
      if (this.signal.aborted) break;
      this.#unlink.push(onAbort(parent, () => this.close(parent?.reason)));
    }
  }

  /** Sets the one timer. `Infinity` only stops it. */
  abortAfter(ms: number, reason: () => Error = timedOut): this {
    clearTimeout(this.#timer);
    if (ms === Infinity || this.signal.aborted) return this;
    const left = ms - MAX_TIMER_MS;
    const fire = () => (left > 0 ? this.abortAfter(left, reason) : this.close(reason()));
    this.#timer = setTimeout(fire, Math.min(ms, MAX_TIMER_MS));
    return this;
  }

  close(reason: unknown = CLOSED): void {
    clearTimeout(this.#timer);
    this.#unlink.forEach((unlink) => unlink());
    this.#controller.abort(reason);
  }

  /** Runs `work`, and then closes. */
  async run<T>(work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    try {
      this.signal.throwIfAborted();
      return await work(this.signal);
    } finally {
      this.close();
    }
  }
}

const timedOut = () => new DeadlineExceededError("the timeout passed");

/** Runs `work` with a signal that aborts with a `DeadlineExceededError` after `ms`. */
export function within<T>(ms: number, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
  return new Scope().abortAfter(ms).run(work);
}

/** Waits for `promise`, but no longer than until `signal` aborts. */
export async function until<T>(signal: Signal, promise: T | PromiseLike<T>): Promise<T> {
  if (!signal) return promise;
  let stop: (() => void) | undefined;
  const aborted = new Promise<void>((resolve) => (stop = onAbort(signal, resolve)));
  try {
    const result = await Promise.race([promise, aborted]);
    signal.throwIfAborted();
    return result as T;
  } finally {
    stop?.();
  }
}

export async function sleep(ms: number, signal: Signal): Promise<void> {
  let timer: ReturnType<typeof setTimeout> | undefined;
  try {
    await until(signal, new Promise((resolve) => (timer = setTimeout(resolve, ms))));
  } finally {
    clearTimeout(timer);
  }
}

/** Shares one run of some work among all who ask meanwhile. It stops when the last has left. */
export class SingleFlight<T> {
  #flight: { scope: Scope; result: Promise<T>; waiting: number } | undefined;

  async run(signal: Signal, work: (signal: AbortSignal) => Promise<T>): Promise<T> {
    signal?.throwIfAborted();
    if (!this.#flight || this.#flight.scope.signal.aborted) {
      const scope = new Scope();
      this.#flight = { scope, result: scope.run(work), waiting: 0 };
    }
    const flight = this.#flight;
    flight.waiting++;
    try {
      return await until(signal, flight.result);
    } finally {
      if (--flight.waiting === 0) flight.scope.close();
    }
  }
}

/** Runs work one at a time, in the order in which it was given. */
export class Queue {
  #last: Promise<unknown> = Promise.resolve();

  run<T>(signal: Signal, work: () => Promise<T>): Promise<T> {
    const result = this.#last.then(() => {
      signal?.throwIfAborted();
      return work();
    });
    this.#last = result.catch(() => undefined);
    return until(signal, result);
  }
}
