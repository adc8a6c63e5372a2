/** Retries calls and reconnects streams, across service restarts and expired tokens. */

import type { DescMessage, Message, MessageShape } from "@bufbuild/protobuf";
import { AuthenticationError, SandmeshError, UnavailableError } from "../errors.js";
import type { Status } from "../gen/google/rpc/status_pb.js";
import * as limits from "../limits.js";
import { errorFromStatus, noAnswer, UNREACHABLE } from "../messages/status.js";
import { Scope, type Signal } from "./aborting.js";
import type { Call, Channel } from "./call.js";
import { Retries, type Credential, type Grant } from "./retries.js";

/** One try of a call. Its scope closes when the try ends. */
export interface Attempt extends Grant {
  scope: Scope;
  /** Takes note of a stream's event, and throws it if it is an error. */
  heard(event: Message): void;
}

export interface Following {
  /** Whether the stream may end without an error. Otherwise that counts as a cut. */
  mayEnd?: boolean;
  /** With `false`, only a token that is refused at the start leads to another attempt. */
  reattach?: boolean;
}

/** Makes calls to one endpoint, with retries. */
export class Transport {
  readonly url: string;
  readonly channel: Channel;
  /** Aborts when the client is closed. */
  readonly closed: AbortSignal;
  wasReached = false;
  readonly #retryTimeoutMs: number;

  constructor(url: string, channel: Channel, retryTimeoutMs: number, closed: AbortSignal) {
    this.url = url;
    this.channel = channel;
    this.closed = closed;
    this.#retryTimeoutMs = retryTimeoutMs;
  }

  readonly silence = (): Error => noAnswer(this.url, "it went silent");

  /** Makes a call once, with no retry. */
  async once<O extends DescMessage>(call: Call<O>, grant: Grant, scope: Scope, ms: number) {
    scope.abortAfter(ms, this.silence);
    const reply = await this.channel.unary(call, present(call, grant), scope.signal);
    this.wasReached = true;
    return reply;
  }

  /** Makes a call with retries. `attemptMs` bounds each attempt. */
  call<O extends DescMessage>(
    call: Call<O>,
    credential: Credential | undefined,
    signal: Signal,
    attemptMs = limits.CALL_MS,
  ): Promise<MessageShape<O>> {
    return this.retrying(credential, signal, (each) =>
      this.once(call, each, each.scope, attemptMs),
    );
  }

  /** Runs `work` until it succeeds, fails for good, or fails and `mayRepeat` says no. */
  retrying<T>(
    credential: Credential | undefined,
    signal: Signal,
    work: (attempt: Attempt) => Promise<T>,
    mayRepeat = () => true,
  ): Promise<T> {
    return new Scope(signal, this.closed).run(async (whole) => {
      const retries = this.#retries(credential, whole);
      for (;;) {
        const scope = new Scope(whole);
        try {
          const heard = (event: Message) => this.#heard(event, retries);
          return await scope.run(async () => work({ ...(await retries.grant()), scope, heard }));
        } catch (error) {
          if (!mayRepeat()) throw error;
          await retries.waitOrThrow(error);
        }
      }
    });
  }

  /**
   * Yields a stream's replies, and reconnects with `resume()` until the reader stops.
   */
  async *follow<O extends DescMessage>(
    resume: () => Call<O>,
    credential: Credential,
    signal: Signal,
    { mayEnd = false, reattach = true }: Following = {},
  ): AsyncGenerator<MessageShape<O>, void> {
    const whole = new Scope(signal, this.closed);
    const retries = this.#retries(credential, whole.signal);
    let wasAttached = false;
    try {
      for (;;) {
        const scope = new Scope(whole.signal);
        try {
          const grant = await retries.grant();
          const call = resume();
          // A mutation's first reply may have to wait for its sandbox to wake.
          scope.abortAfter(
            call.requestId ? limits.CALL_MS : limits.STREAM_SILENCE_MS,
            this.silence,
          );
          for await (const event of this.channel.stream(call, present(call, grant), scope.signal)) {
            // The time that the reader takes is not the server's silence.
            scope.abortAfter(Infinity);
            this.#heard(event, retries);
            wasAttached = true;
            yield event;
            scope.abortAfter(limits.STREAM_SILENCE_MS, this.silence);
          }
          if (mayEnd) return;
          throw new UnavailableError("the stream was cut");
        } catch (error) {
          scope.close();
          if (!reattach && (wasAttached || !(error instanceof AuthenticationError))) throw error;
          await retries.waitOrThrow(error);
        }
      }
    } finally {
      whole.close();
    }
  }

  #retries(credential: Credential | undefined, signal: AbortSignal): Retries {
    const windowMs = (error: SandmeshError) => {
      this.wasReached ||= error.reason !== UNREACHABLE;
      return Math.min(this.#retryTimeoutMs, this.wasReached ? Infinity : limits.FIRST_CONTACT_MS);
    };
    return new Retries(credential, windowMs, signal);
  }

  #heard(reply: Message, retries: Retries): void {
    this.wasReached = true;
    type Chosen = { case?: string; value?: unknown };
    const { event, item = event } = reply as { event?: Chosen; item?: Chosen };
    if (item?.case === "error") throw errorFromStatus(item.value as Status);
    retries.answered();
  }
}

/** Addresses `call` to the grant's session, notes that it is sent, and returns its token. */
export function present(call: Call<DescMessage>, { token, sessionId }: Grant): string {
  // An HTTP library would refuse it too, with an error that quotes it.
  if (!/^[\x21-\x7e]*$/.test(token)) {
    throw new AuthenticationError("the token has a space or another character that no token has");
  }
  if (sessionId) Object.assign(call.request, { sessionId });
  call.sent = true;
  return token;
}
