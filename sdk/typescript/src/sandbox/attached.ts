/** The part of a sandbox's handle that needs only a session: commands, cells, shells and files. */

import { Call } from "../calls/call.js";
import { signalOf } from "../calls/connection.js";
import { toPage } from "../calls/paging.js";
import type { Session } from "../calls/session.js";
import { readCell, runCell } from "../commands/cells.js";
import { Contexts } from "../commands/contexts.js";
import { runCommand, startCommand, type CommandCall } from "../commands/launch.js";
import type * as opts from "../commands/options.js";
import type { Process } from "../commands/process.js";
import { Shell } from "../commands/shell.js";
import { ProcessStartError } from "../errors.js";
import { contentOf } from "../files/content.js";
import { Files } from "../files/files.js";
import { ProcessSchema, ProcessSessionService } from "../gen/sandmesh/v1/processes_pb.js";
import { ShellService } from "../gen/sandmesh/v1/shells_pb.js";
import { checked, checkValue } from "../messages/checks.js";
import { pick } from "../messages/parts.js";
import { addNote } from "../messages/status.js";
import { toMessage } from "../messages/to-message.js";
import type { CallOptions } from "../options.js";
import type { Execution, Result, ShellInfo } from "../records/index.js";

const [BASH, SH] = ["/bin/bash", "/bin/sh"];
const PLACE = { cwd: "string", user: "string" } as const;
const COMMAND = { ...PLACE, env: "object", timeoutMs: "amount", tag: "string" } as const;
const CALLBACKS = {
  onStdout: "function",
  onStderr: "function",
  onResult: "function",
  maxOutputBytes: "amount",
} as const;

/** A sandbox's commands, cells, shells and files. */
export class AttachedSandbox {
  readonly files: Files;
  readonly contexts: Contexts;
  readonly #session: () => Session;
  #shell = BASH;

  /** @internal `forStarts` gives the session in which to start a command. */
  constructor(session: Session, forStarts: () => Session = () => session) {
    this.files = new Files(session);
    this.contexts = new Contexts(forStarts);
    this.#session = forStarts;
  }

  /**
   * Runs a command and waits for its result.
   *
   * Neither a non-zero exit nor a timeout is an error. Aborting the call kills the command.
   */
  async run(command: opts.Command, options: opts.RunOptions = {}): Promise<Result> {
    checked(options, { ...COMMAND, stdin: "data", maxOutputBytes: "amount" });
    const given = options.stdin === undefined ? undefined : contentOf("stdin", options.stdin);
    const stdin = given?.size === 0 ? undefined : given;
    const values = { ...pick(options, COMMAND), stdin: stdin !== undefined };
    return this.#withShell(command, values, (session, call) =>
      runCommand(session, call, { ...options, stdin }),
    );
  }

  /** Starts a command and returns a handle on it. Once it has, `signal` has no effect on it. */
  async start(command: opts.Command, options: opts.StartOptions = {}): Promise<Process> {
    const shape = { ...COMMAND, stdin: "boolean", pty: ["boolean", "object"] } as const;
    const { stdin = true, pty, signal } = checked(options, shape);
    const terminal = pty === true ? {} : pty || undefined;
    const values = { ...pick(options, COMMAND), stdin, terminal };
    return this.#withShell(command, values, (session, call) => startCommand(session, call, signal));
  }

  /**
   * Runs a cell, as in a notebook, and waits for it. Its variables last for later cells.
   *
   * Neither an exception in the code nor a timeout is an error: see the result's `error`. Aborting
   * the call interrupts the cell.
   */
  async runCode(code: string, options: opts.CellOptions = {}): Promise<Execution> {
    checkValue("code", code, "string");
    checked(options, {
      ...CALLBACKS,
      context: ["string", "object"],
      language: "string",
      timeoutMs: "amount",
      env: "object",
    });
    if (typeof options.context === "object") checkValue("context", options.context.name, "string");
    return runCell(this.#session(), code, options);
  }

  /** Waits for a cell that any client started, and returns all that it printed and showed. */
  async execution(processId: string, options: opts.CellCallbacks = {}): Promise<Execution> {
    return readCell(this.#session(), processId, checked(options, CALLBACKS));
  }

  /** Returns a handle on the shell of this name. `cwd` and `user` are for a new one. */
  shell(name = "main", options: opts.PlaceOptions = {}): Shell {
    return new Shell(this.#session, name, checked(options, PLACE));
  }

  /** Returns the shells that exist, oldest first. */
  async shells(options?: CallOptions): Promise<ShellInfo[]> {
    const { listShells } = ShellService.method;
    const reply = await this.#session().call(listShells, {}, signalOf(options));
    return toPage(listShells.output, reply).items;
  }

  /** @internal Tries bash first again, since the sandbox may now have it. */
  protected forgetShell(): void {
    this.#shell = BASH;
  }

  async #withShell<T>(
    command: opts.Command,
    values: object,
    begin: (session: Session, call: CommandCall) => Promise<T>,
  ): Promise<T> {
    checkValue("command", command, ["string", "list"]);
    const session = this.#session();
    const attempt = (argv: readonly string[]) => {
      const process = toMessage(ProcessSchema, { argv, ...values });
      return begin(session, Call.to(ProcessSessionService.method.runProcess, { process }));
    };
    // It tries bash, then sh: only an image without bash pays for an extra call.
    const shell = this.#shell;
    try {
      return await attempt(typeof command === "string" ? [shell, "-c", command] : command);
    } catch (error) {
      if (!(error instanceof ProcessStartError)) throw error;
      if (typeof command !== "string" && command[0]?.includes(" ")) {
        addNote(error, "an array is run without a shell; pass one string for a command line");
      }
      if (typeof command !== "string" || shell === SH || /(cwd|user)$/.test(error.field ?? "")) {
        throw error;
      }
      const result = await attempt([SH, "-c", command]);
      this.#shell = SH;
      return result;
    }
  }
}
