/** A request, and the channel that carries it. */

import type { DescMessage, DescMethod, Message, MessageShape } from "@bufbuild/protobuf";
import { durationFromMs } from "@bufbuild/protobuf/wkt";
import { toMessage, type Values } from "../messages/to-message.js";

export type Method<I extends DescMessage, O extends DescMessage> = Omit<
  DescMethod,
  "input" | "output"
> & { input: I; output: O };

/** A request with its id, so that sending it again, even later, does nothing twice. */
export class Call<O extends DescMessage> {
  readonly method: Method<DescMessage, O>;
  readonly request: Message;
  /** Whether it has been sent, and so may have taken effect. */
  sent = false;

  private constructor(method: Method<DescMessage, O>, request: Message) {
    this.method = method;
    this.request = request;
  }

  static to<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    values: NoInfer<Values<I>>,
  ): Call<O> {
    const request = toMessage(method.input, values);
    if ("requestId" in request) request.requestId ||= randomId();
    return new Call(method, request);
  }

  get requestId(): string | undefined {
    return (this.request as { requestId?: string }).requestId;
  }

  /** Sets how long the server may wait for the call's operation. A repeat may differ in this. */
  waitFor(ms: number): this {
    Object.assign(this.request, { wait: ms ? durationFromMs(ms) : undefined });
    return this;
  }
}

/** `crypto.randomUUID` is missing from a page that was loaded over plain HTTP. */
export function randomId(): string {
  const bytes = crypto.getRandomValues(new Uint8Array(16));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/**
 * Makes single attempts at one endpoint. A failure is a `SandmeshError`. When `signal` aborts,
 * the call ends with its reason. The caller always aborts it in the end, which frees the call.
 */
export interface Channel {
  unary<O extends DescMessage>(
    call: Call<O>,
    token: string,
    signal: AbortSignal,
  ): Promise<MessageShape<O>>;
  stream<O extends DescMessage>(
    call: Call<O>,
    token: string,
    signal: AbortSignal,
  ): AsyncIterable<MessageShape<O>>;
  close(): void;
}
