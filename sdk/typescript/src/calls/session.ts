/** Credentials for the data plane: a session on a sandbox, or on one of its ports. */

import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { NotFoundError, SandmeshError, type AuthenticationError } from "../errors.js";
import {
  SessionSchema,
  SessionService,
  type Session as SessionMessage,
} from "../gen/sandmesh/v1/sessions_pb.js";
import { EARLY_RENEWAL_MS, EARLY_RENEWAL_RETRY_MS } from "../limits.js";
import { checkValue } from "../messages/checks.js";
import { ignoring } from "../messages/status.js";
import type { Values } from "../messages/to-message.js";
import { toRecord } from "../messages/to-record.js";
import type { SessionSource } from "../client-options.js";
import type { SandboxSession } from "../records/index.js";
import { SingleFlight, until, within, type Signal } from "./aborting.js";
import { Call, type Method } from "./call.js";
import type { Connection } from "./connection.js";
import { renewTime, type Credential, type Grant } from "./retries.js";
import type { Following, Transport } from "./transport.js";

type Access = Pick<SandboxSession, "id" | "url" | "token">;

/** Makes calls on the data plane. A subclass says where its tokens come from. */
export abstract class Session implements Credential {
  readonly connection: Connection;

  constructor(connection: Connection) {
    this.connection = connection;
  }

  /** Returns a session whose token is thought to be good. */
  protected abstract access(signal: Signal): Promise<Access>;
  abstract replace(...args: Parameters<Credential["replace"]>): Promise<boolean>;

  async grant(signal: Signal): Promise<Grant> {
    const { id, token } = await this.access(signal);
    return { sessionId: id, token };
  }

  async open(signal: Signal): Promise<Transport> {
    return this.connection.dataPlane((await this.access(signal)).url);
  }

  async call<I extends DescMessage, O extends DescMessage>(
    method: Method<I, O>,
    values: NoInfer<Values<I>>,
    signal: Signal,
    attemptMs?: number,
  ): Promise<MessageShape<O>> {
    return this.send(Call.to(method, values), signal, attemptMs);
  }

  async send<O extends DescMessage>(call: Call<O>, signal: Signal, attemptMs?: number) {
    return (await this.open(signal)).call(call, this, signal, attemptMs);
  }

  async *follow<O extends DescMessage>(resume: () => Call<O>, signal: Signal, how?: Following) {
    yield* (await this.open(signal)).follow(resume, this, signal, how);
  }
}

interface Held {
  session: SandboxSession;
  /** The login that opened it. A session is no use to another. */
  login: string;
  renewTime: number;
  earlyRenewalTime: number;
}

/**
 * A session that the client opens on first use, and whose token it keeps fresh.
 *
 * Without a port, it is the one that all clients with this credential share. With `pin`, an alias
 * is looked up only once, so that a retry cannot reach another sandbox.
 */
export class OwnSession extends Session {
  #sandboxId: string;
  readonly #target: { port?: number; pin?: boolean };
  readonly #opening = new SingleFlight<Held>();
  #held: Held | undefined;

  constructor(
    connection: Connection,
    sandboxId: string,
    target: { port?: number; pin?: boolean } = {},
  ) {
    super(connection);
    this.#sandboxId = sandboxId;
    this.#target = target;
  }

  /** Takes a session that a create or a fork gave to `login`. */
  adopt(message: SessionMessage, login: string): Held {
    const session = toRecord(SessionSchema, message);
    const due = renewTime(session.expireTime);
    // A sandbox's token is renewed early, in case the controller is down when it expires.
    const earlyRenewalTime = this.#target.port ? Infinity : (Date.now() + due) / 2;
    if (this.#target.pin) this.#sandboxId = session.sandboxId;
    return (this.#held = { session, login, renewTime: due, earlyRenewalTime });
  }

  protected async access(signal: Signal): Promise<Access> {
    const login = await this.connection.credential.login(signal);
    const held = this.#held;
    if (held?.login !== login || Date.now() >= held.renewTime) {
      return (await this.#opening.run(signal, (shared) => this.#open(login, shared))).session;
    }
    if (Date.now() >= held.earlyRenewalTime) {
      held.earlyRenewalTime = Date.now() + EARLY_RENEWAL_RETRY_MS;
      // The token is still good, so nothing is lost if this fails.
      within(EARLY_RENEWAL_MS, (soon) => this.#renew(held, soon)).catch(() => undefined);
    }
    return held.session;
  }

  async replace(refused: Grant, error: AuthenticationError, wasAttached: boolean, signal: Signal) {
    const held = this.#held;
    if (held?.session.token !== refused.token) return true;
    held.renewTime = 0;
    // Deleting a session ends the streams that were attached through it. A new call is up to the
    // client's own credential, and so is a stream whose caller has logged in again.
    if (!wasAttached || error.reason !== "TOKEN_REVOKED") return true;
    try {
      await this.#renew(held, signal);
      return true;
    } catch (failure) {
      if (!(failure instanceof SandmeshError)) throw failure;
      if ((await this.connection.credential.login(signal)) !== held.login) return true;
      if (failure instanceof NotFoundError) return false;
      throw failure;
    }
  }

  async #open(login: string, signal: AbortSignal): Promise<Held> {
    if (this.#held?.login === login) {
      // It is not found if it was revoked, or if the server has forgotten it.
      const renewed = await this.#renew(this.#held, signal).catch(ignoring(NotFoundError));
      if (renewed) return renewed;
    }
    const { port } = this.#target;
    const target = port ? { port } : { sandbox: true, shared: true };
    const values = { sandboxId: this.#sandboxId, ...target };
    const opened = await this.connection.call(SessionService.method.createSession, values, signal);
    return this.adopt(opened, await this.connection.credential.login(signal));
  }

  async #renew(held: Held, signal: Signal): Promise<Held> {
    const values = { sessionId: held.session.id };
    const renewed = await this.connection.call(SessionService.method.renewSession, values, signal);
    return this.adopt(renewed, held.login);
  }
}

/** A session that someone else opened. A function is asked again when its token is refused. */
export class GivenSession extends Session {
  readonly #source: SessionSource;
  readonly #asking = new SingleFlight<Access>();
  #held: Access | undefined;

  constructor(connection: Connection, source: SessionSource) {
    super(connection);
    checkValue("session", source, ["object", "function"]);
    this.#source = source;
  }

  protected async access(signal: Signal): Promise<Access> {
    return (this.#held ??= await this.#asking.run(signal, async (shared) => {
      const source = this.#source;
      const given = await until(shared, typeof source === "function" ? source() : source);
      checkValue("session", given, "object");
      for (const name of ["id", "url", "token"] as const) {
        checkValue(`session.${name}`, given[name], "string");
      }
      return given;
    }));
  }

  async replace(refused: Grant, _error: unknown, _wasAttached: boolean, signal: Signal) {
    if (this.#held?.token === refused.token) this.#held = undefined;
    return (await this.access(signal)).token !== refused.token;
  }
}
