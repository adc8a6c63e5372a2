/** `box.contexts`: the kernels that hold cells' state. */

import { signalOf } from "../calls/connection.js";
import { toPage } from "../calls/paging.js";
import type { Session } from "../calls/session.js";
import { CellService, ContextSchema } from "../gen/sandmesh/v1/cells_pb.js";
import { checked } from "../messages/checks.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions } from "../options.js";
import type { Context } from "../records/index.js";
import type { Language, PlaceOptions } from "./options.js";

const { method } = CellService;

/** A sandbox's contexts. Each is a kernel, whose cells share its variables and run in turn. */
export class Contexts {
  readonly #session: () => Session;

  /** @internal */
  constructor(session: () => Session) {
    this.#session = session;
  }

  /** Makes a context and starts its kernel. One that exists and differs is a `ConflictError`. */
  async create(
    name: string,
    options: CallOptions & PlaceOptions & { language?: Language } = {},
  ): Promise<Context> {
    const shape = { language: "string", cwd: "string", user: "string" } as const;
    const { signal, ...rest } = checked(options, shape);
    const values = { context: { name, ...rest } };
    const made = await this.#session().call(method.createContext, values, signal);
    return toRecord(ContextSchema, made);
  }

  /** Interrupts the cell that is running, as Ctrl-C would. The variables are kept. */
  async interrupt(name = "python", options?: CallOptions): Promise<void> {
    await this.#session().call(method.interruptContext, { name }, signalOf(options));
  }

  /** Ends the context's cells and what they started, and gives it a new kernel. */
  async restart(name = "python", options?: CallOptions): Promise<void> {
    await this.#session().call(method.restartContext, { name }, signalOf(options));
  }

  /** Ends a context, its cells and what they started. One that is gone is no error. */
  async delete(name: string, options?: CallOptions): Promise<void> {
    await this.#session().call(method.deleteContext, { name }, signalOf(options));
  }

  /** Returns the contexts, oldest first. */
  async list(options?: CallOptions): Promise<Context[]> {
    const reply = await this.#session().call(method.listContexts, {}, signalOf(options));
    return toPage(method.listContexts.output, reply).items;
  }
}
