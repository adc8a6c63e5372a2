/** A TCP connection to a sandbox's port. */

import { Queue, type Signal } from "../../calls/aborting.js";
import type { Session } from "../../calls/session.js";
import { UnavailableError } from "../../errors.js";
import { toBytes } from "../../files/content.js";
import { PORT_LINGER_MS } from "../../limits.js";
import { errorFromStatus } from "../../messages/status.js";
import type { Bytes } from "../../records/index.js";
import type { PortConnection } from "../../sandbox/ports.js";
import { openCall, PortWriter, type PortCall } from "./writer.js";

const closed = () =>
  new UnavailableError("the connection is closed", { reason: "CONNECTION_CLOSED" });

export async function connect(session: Session, signal: Signal): Promise<OpenPort> {
  return new OpenPort(session, await openCall(session, { lasting: true }, signal));
}

export class OpenPort implements PortConnection {
  readonly #call: PortCall;
  readonly #writer: PortWriter;
  readonly #reads = new Queue();
  #hasReadEof = false;

  constructor(session: Session, call: PortCall) {
    this.#call = call;
    this.#writer = new PortWriter(session, call);
  }

  read(): Promise<Bytes | undefined> {
    return this.#reads.run(undefined, async () => {
      while (!this.#hasReadEof) {
        const event = await this.#receive();
        if (event?.case === "data" && event.value.length) return event.value as Bytes;
      }
      return undefined;
    });
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<Bytes, void> {
    for (let data; (data = await this.read());) yield data;
  }

  async write(data: string | Uint8Array): Promise<void> {
    if (await this.#writer.send(toBytes("data", data))) return;
    this.#call.scope.signal.throwIfAborted();
    throw closed();
  }

  writeEof(): Promise<void> {
    return this.#writer.sendEof();
  }

  async close(): Promise<void> {
    this.#call.scope.abortAfter(PORT_LINGER_MS, closed);
    await Promise.allSettled([this.writeEof(), this.waitForEnd()]);
    this.abort();
  }

  abort(): void {
    this.#call.scope.close(closed());
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Drops what is unread, until both directions have ended. */
  waitForEnd(): Promise<void> {
    return this.#reads.run(undefined, async () => {
      while (await this.#receive());
    });
  }

  async #receive() {
    try {
      const { event } = (await this.#call.duplex.receive()) ?? {};
      if (event?.case === "error") throw errorFromStatus(event.value);
      if (!event && !this.#hasReadEof) throw closed();
      this.#hasReadEof ||= event?.case === "eof";
      return event;
    } catch (error) {
      this.#call.scope.close(error);
      throw error;
    }
  }
}
