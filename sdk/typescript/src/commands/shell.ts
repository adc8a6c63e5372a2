/** A named shell in a sandbox. */

import { Call } from "../calls/call.js";
import { signalOf } from "../calls/connection.js";
import type { Session } from "../calls/session.js";
import { ShellService } from "../gen/sandmesh/v1/shells_pb.js";
import { checked } from "../messages/checks.js";
import type { CallOptions } from "../options.js";
import type { Result } from "../records/index.js";
import { runCommand, startCommand } from "./launch.js";
import type { KeepOptions, PlaceOptions, TimeoutOptions } from "./options.js";
import type { Process } from "./process.js";

/**
 * A handle on a shell whose directory, variables and functions last between calls.
 *
 * It is made by its first call, and every client that uses its name shares it.
 */
export class Shell {
  readonly name: string;
  readonly #session: () => Session;
  readonly #place: PlaceOptions;

  /** @internal */
  constructor(session: () => Session, name: string, place: PlaceOptions) {
    this.name = name;
    this.#session = session;
    this.#place = place;
  }

  /**
   * Runs a command, after any earlier ones, and waits for its result. Its input is empty.
   *
   * A timeout or an abort ends the command and what it started, and keeps the shell.
   */
  async run(command: string, options: TimeoutOptions & KeepOptions = {}): Promise<Result> {
    checked(options, { timeoutMs: "amount", maxOutputBytes: "amount" });
    return runCommand(this.#session(), this.#call(command, options), options);
  }

  /** Queues a command and returns a handle on it, without waiting for it to end. */
  async start(command: string, options: TimeoutOptions = {}): Promise<Process> {
    const { signal } = checked(options, { timeoutMs: "amount" });
    return startCommand(this.#session(), this.#call(command, options), signal);
  }

  /** Ends the shell and all that it started. A later call makes a new one. */
  async delete(options?: CallOptions): Promise<void> {
    const values = { name: this.name };
    await this.#session().call(ShellService.method.deleteShell, values, signalOf(options));
  }

  #call(command: string, { timeoutMs }: TimeoutOptions) {
    const { cwd, user } = this.#place;
    const values = { name: this.name, command, timeoutMs, cwd, user };
    return Call.to(ShellService.method.runShell, values);
  }
}
