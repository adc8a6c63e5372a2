/** Starts a process on the data plane, once, and follows it on the same call. */

import { Scope, until, within, type Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import type { Session } from "../calls/session.js";
import { SandmeshError, UnavailableError } from "../errors.js";
import type { Content } from "../files/content.js";
import type { CellEventSchema } from "../gen/sandmesh/v1/cells_pb.js";
import {
  OutcomeSchema,
  ProcessSchema,
  ProcessSessionService,
  type OutputEventSchema,
} from "../gen/sandmesh/v1/processes_pb.js";
import { CLEAN_UP_MS, DEFAULT_MAX_OUTPUT_BYTES } from "../limits.js";
import { addNote } from "../messages/status.js";
import { toRecord } from "../messages/to-record.js";
import type { Result } from "../records/index.js";
import { Collector, Cursor } from "./output.js";
import { Process } from "./process.js";

export type CommandCall = Call<typeof OutputEventSchema>;

/** Sends a request that starts a process, and reads its events across cuts. */
export class Launch<O extends typeof OutputEventSchema | typeof CellEventSchema> {
  process: Process | undefined;
  readonly #session: Session;
  readonly #call: Call<O>;

  constructor(session: Session, call: Call<O>) {
    this.#session = session;
    this.#call = call;
  }

  /** Yields `started` and what follows. `readOn` asks for the events that have not been read. */
  async *events(readOn: (processId: string) => Call<O>, signal: Signal) {
    // By its id once it has one, so that not even a worker that lost its disk starts it again.
    const resume = () => (this.process ? readOn(this.process.id) : this.#call);
    for await (const reply of this.#session.follow(resume, signal)) {
      if (reply.event.case === "started") {
        this.process = new Process(this.#session, toRecord(ProcessSchema, reply.event.value));
      }
      yield reply;
    }
  }

  /** Returns a handle once the process has started. */
  async detached(signal: Signal): Promise<Process> {
    Object.assign(this.#call.request, { detach: true });
    const events = this.events(() => this.#call, signal);
    while (!this.process) await events.next();
    await events.return();
    return this.process;
  }

  /** Runs `work`. Kills the process if that is aborted or a callback throws, but not otherwise. */
  async guard<T>(signal: Signal, work: () => Promise<T>): Promise<T> {
    try {
      return await work();
    } catch (error) {
      if (this.#call.sent && (signal?.aborted || !(error instanceof SandmeshError))) {
        await this.kill(error);
      }
      throw error;
    }
  }

  async kill(cause: unknown): Promise<void> {
    try {
      await within(CLEAN_UP_MS, async (signal) => {
        // The request id is the same, so this starts nothing a second time.
        await (this.process ?? (await this.detached(signal))).kill({ signal });
      });
    } catch (error) {
      addNote(cause, `the command may still be running: ${String(error)}`);
    }
  }
}

export function startCommand(session: Session, call: CommandCall, signal: Signal) {
  const launch = new Launch(session, call);
  return launch.guard(signal, () => launch.detached(signal));
}

/** Starts a command, feeds it its input, and returns its result. */
export async function runCommand(
  session: Session,
  call: CommandCall,
  options: { stdin?: Content; maxOutputBytes?: number; signal?: AbortSignal },
): Promise<Result> {
  const { stdin, maxOutputBytes = DEFAULT_MAX_OUTPUT_BYTES, signal } = options;
  const launch = new Launch(session, call);
  const [cursor, collector] = [new Cursor(0), new Collector(maxOutputBytes)];
  const readOn = (processId: string) =>
    Call.to(ProcessSessionService.method.readOutput, { processId, offset: cursor.offset });
  const feeding = stdin && new Scope(signal);
  let failed: { error: unknown } | undefined;

  async function fail(error: unknown) {
    if (feeding?.signal.aborted) return;
    // Left alone, the command would wait for the rest of its input for ever.
    failed = { error };
    await launch.kill(error);
  }

  const result = await launch.guard(signal, async () => {
    try {
      for await (const reply of launch.events(readOn, signal)) {
        if (reply.event.case === "started" && feeding && launch.process) {
          void feed(launch.process, stdin, feeding.signal).catch(fail);
        }
        const chunk = cursor.advance(reply);
        if (chunk) collector.add(chunk);
        if (reply.event.case === "outcome") {
          return collector.result(toRecord(OutcomeSchema, reply.event.value));
        }
      }
      throw new UnavailableError("the output ended without an outcome");
    } finally {
      feeding?.close();
    }
  });
  if (failed && (result.outcome === "signaled" || !(failed.error instanceof SandmeshError))) {
    throw failed.error;
  }
  return result;
}

async function feed(process: Process, stdin: Content, signal: AbortSignal): Promise<void> {
  const pieces = stdin.pieces();
  let left = stdin.size ?? Infinity;
  try {
    for (;;) {
      const { done, value = new Uint8Array() } = await until(signal, pieces.next());
      const close = done || (left -= value.length) === 0;
      if (!(await process.feed(value, { close, signal })) || close) return;
    }
  } finally {
    // Not awaited: a quiet source ends only when its pending read does.
    pieces.return().catch(() => undefined);
  }
}
