/**
 * Sends a port connection's bytes in a series of short requests, since proxies cut long ones.
 *
 * The call that opened the connection carries the first. Its replies go on after its requests have
 * ended, and no proxy limits those. Each later request is a call of its own, made when there is data.
 */

import { Queue, Scope, sleep } from "../../calls/aborting.js";
import { Call } from "../../calls/call.js";
import type { Session } from "../../calls/session.js";
import { SandmeshError, UnavailableError } from "../../errors.js";
import { split } from "../../files/content.js";
import {
  ConnectPortRequestSchema,
  PortSessionService,
  type PortEvent,
} from "../../gen/sandmesh/v1/ports_pb.js";
import * as limits from "../../limits.js";
import { toMessage, type Values } from "../../messages/to-message.js";
import { openDuplex, type Duplex } from "../channel.js";

type Request = Values<typeof ConnectPortRequestSchema>;

/** One call of a connection. Closing its scope cancels it. */
export interface PortCall {
  duplex: Duplex<PortEvent>;
  scope: Scope;
  connectionId: string;
  startTime: number;
}

/** Opens a call, and retries only until its first reply. */
export async function openCall(
  session: Session,
  first: Request,
  signal: AbortSignal | undefined,
  mayRepeat?: () => boolean,
): Promise<PortCall> {
  const call = Call.to(PortSessionService.method.connectPort, first);
  const transport = await session.open(signal);
  return transport.retrying(
    session,
    signal,
    async (attempt) => {
      const [scope, startTime] = [new Scope(signal, transport.closed), performance.now()];
      try {
        const duplex = openDuplex(transport, call, attempt, scope.signal);
        scope.abortAfter(limits.CALL_MS, transport.silence);
        const connected = await duplex.receive();
        scope.abortAfter(Infinity);
        if (!connected) throw new UnavailableError("the stream was cut");
        attempt.heard(connected);
        return { duplex, scope, connectionId: connected.connectionId, startTime };
      } catch (error) {
        scope.close();
        throw error;
      }
    },
    mayRepeat,
  );
}

export class PortWriter {
  readonly #session: Session;
  readonly #opening: PortCall;
  readonly #turns = new Queue();
  #latest: PortCall;
  #isOpen = true;
  #hasSentEof = false;
  #timer: NodeJS.Timeout | undefined;

  constructor(session: Session, opening: PortCall) {
    this.#session = session;
    this.#opening = this.#latest = opening;
    this.#use(opening);
  }

  /** Sends `data`. Returns false if the connection takes no more. */
  send(data: Uint8Array): Promise<boolean> {
    const pieces = [...split(data, limits.PORT_CHUNK_BYTES)];
    return this.#turns.run(undefined, async () => {
      for (const piece of pieces) {
        if (this.#hasSentEof || !(await this.#send({ data: piece }))) return false;
        // The timer's turn may be far behind a busy writer's.
        if (this.#timeLeft() <= 0) await this.#finish({ continues: true });
      }
      return true;
    });
  }

  sendEof(): Promise<void> {
    return this.#turns.run(undefined, async () => {
      if (!this.#hasSentEof && (await this.#open())) await this.#finish({ eof: true });
      this.#hasSentEof = true;
    });
  }

  #timeLeft(): number {
    const { connectionId, startTime } = this.#latest;
    // Without an id, as from an older worker, all must go in one call.
    return connectionId ? startTime + limits.PORT_INPUT_MS - performance.now() : Infinity;
  }

  #use(call: PortCall): void {
    [this.#latest, this.#isOpen] = [call, true];
    if (!call.connectionId) return;
    const expire = async () => {
      if (this.#latest === call && this.#isOpen) await this.#finish({ continues: true });
    };
    this.#timer = setTimeout(
      () => void this.#turns.run(undefined, expire),
      this.#timeLeft(),
    ).unref();
  }

  async #send(request: Request): Promise<boolean> {
    const message = toMessage(ConnectPortRequestSchema, request);
    return (await this.#open()) && this.#latest.duplex.send(message);
  }

  async #finish(last: Request): Promise<void> {
    clearTimeout(this.#timer);
    if (await this.#send(last)) this.#latest.duplex.finish();
    this.#isOpen = false;
  }

  /** Makes sure that there is a call to send in. Returns false if the connection has ended. */
  async #open(): Promise<boolean> {
    if (this.#opening.duplex.hasEnded) return false;
    if (this.#isOpen) return true;
    try {
      const call = await this.#callAgain();
      if (call.connectionId !== this.#opening.connectionId) {
        call.scope.close();
        return false;
      }
      // The worker answers only once it has all that the last call carried.
      if (this.#latest !== this.#opening) this.#latest.scope.close();
      this.#use(call);
      return true;
    } catch (error) {
      // If the worker has ended the input itself, what the server sent is still to be read.
      // Otherwise the server would wait for the rest, and the reader for its answer.
      const isEnded = error instanceof SandmeshError && error.field === "connection_id";
      if (!isEnded) this.#opening.scope.close(error);
      return false;
    }
  }

  /** A new token needs the controller. The connection outlives its outage, so this waits long. */
  async #callAgain(): Promise<PortCall> {
    const { connectionId, duplex, scope } = this.#opening;
    const giveUpTime = performance.now() + limits.PORT_STALL_MS;
    const isWanted = () => !duplex.hasEnded && performance.now() < giveUpTime;
    for (;;) {
      try {
        return await openCall(this.#session, { connectionId }, scope.signal, isWanted);
      } catch (error) {
        if (!(error instanceof UnavailableError) || error.field || !isWanted()) throw error;
        await sleep(limits.LONGEST_BACKOFF_MS, scope.signal);
      }
    }
  }
}
