/** One command in a sandbox. */

import { Queue, sleep, type Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import { signalOf } from "../calls/connection.js";
import type { Session } from "../calls/session.js";
import { Stream } from "../calls/stream.js";
import { StateError, UnavailableError } from "../errors.js";
import { split, toBytes } from "../files/content.js";
import {
  OutcomeSchema,
  ProcessService,
  ProcessSessionService,
} from "../gen/sandmesh/v1/processes_pb.js";
import { CHUNK_BYTES, DEFAULT_MAX_OUTPUT_BYTES } from "../limits.js";
import { checked } from "../messages/checks.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions } from "../options.js";
import type { Chunk, ProcessInfo, Result } from "../records/index.js";
import type { InputOptions, KeepOptions, OutputOptions, WaitOptions } from "./options.js";
import { Collector, Cursor } from "./output.js";

const { method } = ProcessSessionService;

/** A handle on a command. The command goes on whether or not anyone holds one. */
export class Process {
  readonly id: string;
  /** As last seen. It gets its `outcome` when the output is read to its end, or by `refresh`. */
  info: ProcessInfo;
  readonly #session: Session;
  readonly #input = new Queue();

  /** @internal */
  constructor(session: Session, info: ProcessInfo) {
    this.id = info.id;
    this.info = info;
    this.#session = session;
  }

  /** Fetches the process's record, updates `info` and returns it. */
  async refresh(options?: CallOptions): Promise<ProcessInfo> {
    const values = { sandboxId: this.info.sandboxId, processId: this.id };
    const { connection } = this.#session;
    this.info = await connection.fetch(ProcessService.method.getProcess, values, signalOf(options));
    return this.info;
  }

  /** Yields the output until the command ends, with no byte lost or repeated across cuts. */
  output(options: OutputOptions = {}): Stream<Chunk> {
    const shape = {
      offset: "integer",
      follow: "boolean",
      reattach: "boolean",
      timeoutMs: "amount",
    } as const;
    const { timeoutMs, signal } = checked(options, shape);
    return new Stream(signal, (open) => this.#chunks(options, open), timeoutMs);
  }

  /** Waits for the end, and returns the result. Aborting it leaves the command running. */
  async wait(options: WaitOptions & KeepOptions = {}): Promise<Result> {
    const shape = { timeoutMs: "amount", maxOutputBytes: "amount" } as const;
    const { maxOutputBytes = DEFAULT_MAX_OUTPUT_BYTES, ...rest } = checked(options, shape);
    const collector = new Collector(maxOutputBytes);
    for await (const chunk of this.output(rest)) collector.add(chunk);
    if (!this.info.outcome) throw new UnavailableError("the output ended without an outcome");
    return collector.result(this.info.outcome);
  }

  /**
   * Writes to the command's input, and waits while it does not read. Writes arrive in the order of
   * their calls. If it takes no more, that is a `StateError` with the reason `INPUT_CLOSED`.
   */
  async write(data: string | Uint8Array, options: InputOptions = {}): Promise<void> {
    checked(options, { close: "boolean", requestId: "string" });
    const bytes = toBytes("data", data);
    if (!(await this.feed(bytes, options)) && bytes.length && !options.close) {
      const message = "the command takes no input: it has ended, or its input is not open";
      throw new StateError(message, { reason: "INPUT_CLOSED" });
    }
  }

  /** Gives the command end-of-file. */
  async closeStdin(options?: CallOptions): Promise<void> {
    await this.feed(new Uint8Array(), { close: true, signal: signalOf(options) });
  }

  /** Ends the command and all of its descendants. */
  async kill(options?: CallOptions): Promise<void> {
    await this.#session.call(method.killProcess, { processId: this.id }, signalOf(options));
  }

  /** Sends a signal, by its Linux number, to the command's process group. */
  async signal(number: number, options?: CallOptions): Promise<void> {
    const values = { processId: this.id, signal: number };
    await this.#session.call(method.signalProcess, values, signalOf(options));
  }

  /** Changes the size of the command's terminal. */
  async resize(rows: number, columns: number, options?: CallOptions): Promise<void> {
    const values = { processId: this.id, terminal: { rows, columns } };
    await this.#session.call(method.resizeTerminal, values, signalOf(options));
  }

  /** @internal Writes like `write`, and returns whether the command takes more. */
  feed(bytes: Uint8Array, { close, requestId, signal }: InputOptions): Promise<boolean> {
    const pieces = bytes.length ? [...split(bytes, CHUNK_BYTES)] : [bytes];
    return this.#input.run(signal, async () => {
      for (const [index, data] of pieces.entries()) {
        const call = Call.to(method.writeInput, {
          processId: this.id,
          data,
          close: close && index === pieces.length - 1,
          requestId: requestId && `${requestId}/${index}`,
        });
        if ((await this.#sendInput(call, signal)).closed) return false;
      }
      return true;
    });
  }

  async #sendInput(call: Call<typeof method.writeInput.output>, signal: Signal) {
    for (;;) {
      try {
        return await this.#session.send(call, signal, Infinity);
      } catch (error) {
        // The server also answers so while the command is merely not reading, which may go on for
        // any time. In an outage, reading its output fails too.
        if (!(error instanceof UnavailableError) || error.retryAfter === undefined) throw error;
        const chunks = this.#chunks({ follow: false }, signal);
        const first = await chunks.next();
        await chunks.return(false);
        if (first.done && first.value) throw error;
        await sleep(error.retryAfter * 1000, signal);
      }
    }
  }

  /** Yields the output, and returns whether the command has ended. */
  async *#chunks(options: OutputOptions, signal: Signal): AsyncGenerator<Chunk, boolean> {
    const { offset = 0, follow = true, reattach } = options;
    const cursor = new Cursor(offset);
    const resume = () =>
      Call.to(method.readOutput, { processId: this.id, offset: cursor.offset, noFollow: !follow });
    for await (const reply of this.#session.follow(resume, signal, { mayEnd: !follow, reattach })) {
      const chunk = cursor.advance(reply);
      if (chunk) yield chunk;
      if (reply.event.case === "outcome") {
        const outcome = toRecord(OutcomeSchema, reply.event.value);
        this.info = { ...this.info, outcome, outputSize: cursor.offset };
        return true;
      }
    }
    const gap = cursor.unreportedGap();
    if (gap) yield gap;
    return false;
  }
}
