/** Runs code cells, and gathers their events into an `Execution`. */

import { create } from "@bufbuild/protobuf";
import { until } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import type { Session } from "../calls/session.js";
import { UnavailableError } from "../errors.js";
import * as pb from "../gen/sandmesh/v1/cells_pb.js";
import { OutcomeSchema } from "../gen/sandmesh/v1/processes_pb.js";
import { DEFAULT_MAX_OUTPUT_BYTES, MAX_CELL_JSON_CHARACTERS } from "../limits.js";
import { toRecord } from "../messages/to-record.js";
import type { CellResult, Execution } from "../records/index.js";
import { Launch } from "./launch.js";
import type { CellCallbacks, CellOptions } from "./options.js";
import { Tail } from "./output.js";

const { method } = pb.CellService;
const encoder = new TextEncoder();

/** Runs a cell, and stops it if the call is aborted. */
export function runCell(session: Session, code: string, options: CellOptions): Promise<Execution> {
  const { context, language, timeoutMs, env, signal } = options;
  const name = typeof context === "object" ? context.name : context;
  const call = Call.to(method.runCode, { code, context: name, language, timeoutMs, env });
  const launch = new Launch(session, call);
  const gatherer = new Gatherer(options);
  return launch.guard(signal, () => gatherer.gather(launch.events(gatherer.readOn, signal)));
}

/** Waits for a cell that has already started. */
export async function readCell(session: Session, processId: string, options: CellCallbacks) {
  const gatherer = new Gatherer(options);
  const events = session.follow(() => gatherer.readOn(processId), options.signal);
  return { ...(await gatherer.gather(events)), processId };
}

/** Passes events to callbacks, and keeps the end of stdout and of stderr. */
class Gatherer {
  readonly #options: CellCallbacks;
  readonly #streams: Record<"stdout" | "stderr", Tail>;
  readonly #results: CellResult[] = [];
  #offset = 0;
  #hasGap = false;
  #jsonLeft = MAX_CELL_JSON_CHARACTERS;

  constructor(options: CellCallbacks) {
    const limit = options.maxOutputBytes ?? DEFAULT_MAX_OUTPUT_BYTES;
    this.#options = options;
    this.#streams = { stdout: new Tail(limit), stderr: new Tail(limit) };
  }

  readonly readOn = (processId: string) =>
    Call.to(method.readCell, { processId, offset: this.#offset });

  async gather(events: AsyncIterable<pb.CellEvent>): Promise<Execution> {
    const { onStdout, onStderr, onResult, signal } = this.#options;
    let processId = "";
    for await (const { event, offset } of events) {
      this.#offset = Math.max(this.#offset, Number(offset));
      if (event.case === "started") processId = event.value.id;
      if (event.case === "gap") this.#hasGap = true;
      if (event.case === "stdout" || event.case === "stderr") {
        this.#streams[event.case].add(encoder.encode(event.value));
        await until(signal, (event.case === "stdout" ? onStdout : onStderr)?.(event.value));
      }
      if (event.case === "display") {
        const result = this.#result(event.value);
        this.#results.push(result);
        await until(signal, onResult?.(result));
      }
      if (event.case === "end") return this.#execution(processId, event.value);
    }
    throw new UnavailableError("the cell's events ended early");
  }

  #execution(processId: string, end: pb.CellEnd): Execution {
    const outcome = toRecord(OutcomeSchema, end.outcome ?? create(OutcomeSchema));
    const { stdout, stderr } = this.#streams;
    const results = this.#results;
    return {
      text: results.findLast((each) => each.isValue)?.text["text/plain"],
      stdout: stdout.text(),
      stderr: stderr.text(),
      results,
      error: end.error && toRecord(pb.CellErrorSchema, end.error),
      outcome: outcome.kind,
      truncated:
        this.#hasGap || stdout.truncated || stderr.truncated || results.some(({ note }) => note),
      stateLost: outcome.stateLost,
      executionCount: end.executionCount,
      processId,
      denials: outcome.denials,
    };
  }

  #result(message: pb.CellResult): CellResult {
    const notes = message.note ? [message.note] : [];
    const text: [string, string][] = [];
    const json: [string, unknown][] = [];
    for (const [type, data] of Object.entries(message.text)) {
      if (!type.endsWith("json")) {
        text.push([type, data]);
      } else if (data.length > this.#jsonLeft) {
        notes.push(`${type} was left out: the cell has too much JSON`);
      } else {
        this.#jsonLeft -= data.length;
        try {
          json.push([type, JSON.parse(data)]);
        } catch {
          notes.push(`${type} was left out: it is not JSON`);
        }
      }
    }
    return {
      text: Object.fromEntries(text),
      json: Object.fromEntries(json),
      binary: message.binary as CellResult["binary"],
      isValue: message.isValue,
      note: notes.join("; "),
    };
  }
}
