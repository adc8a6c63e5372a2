/// <reference lib="esnext.disposable" preserve="true" />
/** The async iterator that every streaming call returns. */

import { Scope, type Signal } from "./aborting.js";

/** Ends the call of a stream that was dropped. A browser has only six connections to a host. */
const dropped = new FinalizationRegistry<Reading<unknown>>((reading) => void reading.end());

type Items<T> = (signal: AbortSignal) => AsyncGenerator<T, unknown>;

/** A stream's state. It is apart from the `Stream`, which a stack trace would keep alive. */
class Reading<T> {
  readonly #open: () => [Scope, AsyncGenerator<T, unknown>];
  #opened: [Scope, AsyncGenerator<T, unknown>] | undefined;
  #hasEnded = false;

  constructor(signal: Signal, items: Items<T>, timeoutMs: number) {
    this.#open = () => {
      const scope = new Scope(signal).abortAfter(timeoutMs);
      return [scope, items(scope.signal)];
    };
  }

  async next(): Promise<IteratorResult<T, undefined>> {
    if (this.#hasEnded) return this.end();
    const [scope, items] = (this.#opened ??= this.#open());
    try {
      scope.signal.throwIfAborted();
      const step = await items.next();
      if (!step.done) return step;
    } catch (error) {
      if (!this.#hasEnded) {
        await this.end();
        throw error;
      }
    }
    return this.end();
  }

  async end(): Promise<IteratorReturnResult<undefined>> {
    this.#hasEnded = true;
    this.#opened?.[0].close();
    await this.#opened?.[1].return(undefined);
    return { done: true, value: undefined };
  }
}

/**
 * Items that arrive over time, for `for await`. The call begins with the first read.
 *
 * Leaving the loop, `return()` or `await using` ends the call at once. A generator would first
 * wait for a pending read, which on a quiet stream is for ever.
 */
export class Stream<T> implements AsyncIterableIterator<T>, AsyncDisposable {
  readonly #reading: Reading<T>;

  /** @internal */
  constructor(signal: Signal, items: Items<T>, timeoutMs = Infinity) {
    this.#reading = new Reading(signal, items, timeoutMs);
    dropped.register(this, this.#reading);
  }

  next(): Promise<IteratorResult<T, undefined>> {
    // The callback holds the stream, so that it does not count as dropped during a read.
    return this.#reading.next().finally(() => void this.#reading);
  }

  return(): Promise<IteratorReturnResult<undefined>> {
    return this.#reading.end();
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.return();
  }
}
