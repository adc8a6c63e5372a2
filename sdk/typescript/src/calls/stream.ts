/// <reference lib="esnext.disposable" preserve="true" />
/** The async iterator that every streaming call returns. */

import { Scope, type Signal } from "./aborting.js";

/** Ends the call of a stream that was dropped. A browser has only six connections to a host. */
const dropped = new FinalizationRegistry<Scope>((scope) => scope.close());

/**
 * Items that arrive over time, for `for await`. The call begins with the first read.
 *
 * Leaving the loop, `return()` or `await using` ends the call at once. A generator would first
 * wait for a pending read, which on a quiet stream is for ever.
 */
export class Stream<T> implements AsyncIterableIterator<T>, AsyncDisposable {
  readonly #open: () => [Scope, AsyncGenerator<T, unknown>];
  #opened: [Scope, AsyncGenerator<T, unknown>] | undefined;
  #ended = false;

  /** @internal */
  constructor(
    signal: Signal,
    items: (signal: AbortSignal) => AsyncGenerator<T, unknown>,
    timeoutMs = Infinity,
  ) {
    this.#open = () => {
      const scope = new Scope(signal).abortAfter(timeoutMs);
      return [scope, items(scope.signal)];
    };
  }

  async next(): Promise<IteratorResult<T, undefined>> {
    if (this.#ended) return this.return();
    if (!this.#opened) {
      this.#opened = this.#open();
      dropped.register(this, this.#opened[0]);
    }
    const [scope, items] = this.#opened;
    try {
      scope.signal.throwIfAborted();
      const step = await items.next();
      if (!step.done) return step;
    } catch (error) {
      if (!this.#ended) {
        await this.return();
        throw error;
      }
    }
    return this.return();
  }

  async return(): Promise<IteratorReturnResult<undefined>> {
    this.#ended = true;
    this.#opened?.[0].close();
    await this.#opened?.[1].return(undefined);
    return { done: true, value: undefined };
  }

  [Symbol.asyncIterator](): this {
    return this;
  }

  async [Symbol.asyncDispose](): Promise<void> {
    await this.return();
  }
}
