/** What every part of a sandbox's handle needs: its id, its record and its session. */

import type { DescMessage } from "@bufbuild/protobuf";
import type { Signal } from "../calls/aborting.js";
import type { Method } from "../calls/call.js";
import { signalOf, type Connection } from "../calls/connection.js";
import { Lister } from "../calls/paging.js";
import { OwnSession } from "../calls/session.js";
import { Process } from "../commands/process.js";
import { NotFoundError, StateError } from "../errors.js";
import type { OperationSchema } from "../gen/google/longrunning/operations_pb.js";
import { ProcessService } from "../gen/sandmesh/v1/processes_pb.js";
import { SandboxSchema, SandboxService } from "../gen/sandmesh/v1/sandboxes_pb.js";
import { SessionService } from "../gen/sandmesh/v1/sessions_pb.js";
import { ignoring } from "../messages/status.js";
import type { Values } from "../messages/to-message.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions, Page, PageOptions } from "../options.js";
import type { ProcessInfo, SandboxInfo, SandboxSession, State } from "../records/index.js";
import { AttachedSandbox } from "./attached.js";
import type { ProcessFilter } from "./options.js";

/** A sandbox's identity, last known record, processes and sessions. */
export class SandboxBase extends AttachedSandbox {
  /** Its id; or for a handle from `client.sandbox`, the id or alias as it was given. */
  readonly id: string;
  readonly #session: OwnSession;
  #info: SandboxInfo | undefined;

  /** @internal */
  constructor(connection: Connection, known: SandboxInfo | string, granted?: OwnSession) {
    const id = typeof known === "string" ? known : known.id;
    const session = granted ?? new OwnSession(connection, id);
    // An alias may name another sandbox by now, so it is looked up for each command.
    const byAlias = () => new OwnSession(connection, id, { pin: true });
    super(session, id.startsWith("sbx_") ? undefined : byAlias);
    this.id = id;
    this.#session = session;
    this.#info = typeof known === "string" ? undefined : known;
  }

  /** The sandbox's record as last fetched. `refresh` fetches it again. */
  get info(): SandboxInfo {
    if (this.#info) return this.#info;
    const message = `sandbox ${this.id} has not been read yet; call refresh() first`;
    throw new StateError(message, { reason: "NOT_READ" });
  }

  /** The alias in `info`, or an empty string. */
  get alias(): string {
    return this.info.alias;
  }

  /** The labels in `info`. */
  get labels(): Record<string, string> {
    return this.info.labels;
  }

  /** Fetches the current state. It is `"deleted"` once the sandbox is gone. */
  async state(options?: CallOptions): Promise<State> {
    return (await this.refresh(options).catch(ignoring(NotFoundError)))?.state ?? "deleted";
  }

  /** Fetches the sandbox's record, updates `info` and returns it. */
  async refresh(options?: CallOptions): Promise<SandboxInfo> {
    const { getSandbox } = SandboxService.method;
    const values = { sandboxId: this.id };
    return this.remember(await this.connection.fetch(getSandbox, values, signalOf(options)));
  }

  /** Returns a handle on a process that any client started earlier. */
  async process(processId: string, options?: CallOptions): Promise<Process> {
    const { getProcess } = ProcessService.method;
    const values = { sandboxId: this.id, processId };
    return this.#handle(await this.connection.fetch(getProcess, values, signalOf(options)));
  }

  /** Returns the sandbox's processes, running or ended, oldest first. */
  async processes(options?: ProcessFilter): Promise<Process[]> {
    return (await this.#processes().all(options)).map((info) => this.#handle(info));
  }

  /** Returns one page of `processes`. */
  async processesPage(options?: ProcessFilter & PageOptions): Promise<Page<Process>> {
    const page = await this.#processes().page(options);
    return { ...page, items: page.items.map((info) => this.#handle(info)) };
  }

  /**
   * Opens a session for someone else, such as a web page, to pass to `client.attach`.
   *
   * For an hour, its token can do anything inside this sandbox, as root too, and nothing outside.
   */
  async createSession(options?: CallOptions): Promise<SandboxSession> {
    const values = { sandboxId: this.id, sandbox: true };
    return this.connection.fetch(SessionService.method.createSession, values, signalOf(options));
  }

  /** Revokes a session. Its open streams end within 5 seconds, and its commands go on. */
  async revokeSession(sessionId: string, options?: CallOptions): Promise<void> {
    const { deleteSession } = SessionService.method;
    await this.connection.call(deleteSession, { sessionId }, signalOf(options));
  }

  /** @internal */
  protected get connection(): Connection {
    return this.#session.connection;
  }

  /** @internal */
  protected remember(info: SandboxInfo): SandboxInfo {
    return (this.#info = info);
  }

  /** @internal Runs an operation on this sandbox, and updates `info` from its result. */
  protected async change<I extends DescMessage>(
    method: Method<I, typeof OperationSchema>,
    values: NoInfer<Values<I>>,
    signal: Signal,
  ): Promise<void> {
    const all = { ...values, sandboxId: this.id };
    const changed = await this.connection.operate(method, all, SandboxSchema, signal);
    this.remember(toRecord(SandboxSchema, changed));
  }

  #processes() {
    return Lister.of(
      this.connection,
      ProcessService.method.listProcesses,
      { runningOnly: "boolean", newestFirst: "boolean" },
      ({ runningOnly, newestFirst }: ProcessFilter) => ({
        sandboxId: this.id,
        runningOnly,
        newestFirst,
      }),
    );
  }

  #handle(info: ProcessInfo): Process {
    const isOwn = info.sandboxId === this.id;
    const session = isOwn ? this.#session : new OwnSession(this.connection, info.sandboxId);
    return new Process(session, info);
  }
}
