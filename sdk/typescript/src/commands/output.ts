/** Tracks a reader's offset in a process's output, and keeps a bounded tail of it. */

import { join } from "../files/content.js";
import { Stream, type OutputEvent } from "../gen/sandmesh/v1/processes_pb.js";
import { showAs } from "../messages/showing.js";
import type { Bytes, Chunk, Outcome, Result } from "../records/index.js";

const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** An offset in the output, so that each byte is delivered once across reconnects. */
export class Cursor {
  offset: number;
  #gap = 0;

  constructor(offset: number) {
    this.offset = offset;
  }

  /** Moves past an event, and returns what is new in it, if anything. */
  advance({ event }: OutputEvent): Chunk | undefined {
    if (event.case === "gap") this.#skipTo(Number(event.value.offset + event.value.size));
    if (event.case === "outcome") return this.unreportedGap();
    if (event.case !== "chunk") return undefined;
    const { offset, stream } = event.value;
    this.#skipTo(Number(offset));
    const data = event.value.data.subarray(this.offset - Number(offset)) as Bytes;
    if (stream === Stream.RECORDS) this.offset += data.length;
    else if (data.length) return this.#take(data, stream === Stream.STDERR ? "stderr" : "stdout");
    return undefined;
  }

  /** Returns an empty chunk for a gap that no bytes followed, if there is one. */
  unreportedGap(): Chunk | undefined {
    return this.#gap ? this.#take(new Uint8Array(), "stdout") : undefined;
  }

  #take(data: Bytes, stream: Chunk["stream"]): Chunk {
    const chunk = { data, stream, offset: this.offset, gap: this.#gap };
    this.offset += data.length;
    this.#gap = 0;
    return chunk;
  }

  #skipTo(offset: number): void {
    this.#gap += Math.max(0, offset - this.offset);
    this.offset = Math.max(this.offset, offset);
  }
}

/** A ring buffer of the last `limit` bytes. It grows only as they come. */
export class Tail {
  truncated = false;
  readonly #limit: number;
  #ring = new Uint8Array();
  #size = 0;
  #end = 0;

  constructor(limit: number) {
    this.#limit = Math.floor(limit);
  }

  add(data: Uint8Array): void {
    const wanted = this.#size + data.length;
    this.truncated ||= wanted > this.#limit;
    if (wanted > this.#ring.length && this.#ring.length < this.#limit) {
      const grown = new Uint8Array(Math.min(this.#limit, Math.max(wanted, 2 * this.#size)));
      grown.set(this.#ring.subarray(0, this.#size));
      [this.#ring, this.#end] = [grown, this.#size];
    }
    const room = this.#ring.length;
    if (!room) return;
    const kept = data.subarray(Math.max(0, data.length - room));
    this.#ring.set(kept.subarray(0, room - this.#end), this.#end);
    this.#ring.set(kept.subarray(room - this.#end));
    this.#end = (this.#end + kept.length) % room;
    this.#size = Math.min(wanted, room);
  }

  bytes(): Bytes {
    if (this.#size < this.#ring.length) return this.#ring.slice(0, this.#size);
    return join([this.#ring.subarray(this.#end), this.#ring.subarray(0, this.#end)]);
  }

  /** Returns text that was added as UTF-8, without a character that was cut in two. */
  text(): string {
    const bytes = this.bytes();
    const start = bytes.findIndex((byte) => (byte & 0xc0) !== 0x80);
    return start < 0 ? "" : decoder.decode(bytes.subarray(start));
  }
}

/** Keeps the last `limit` bytes of stdout, and of stderr. */
export class Collector {
  readonly #streams: Record<Chunk["stream"], Tail>;
  #hasGap = false;

  constructor(limit: number) {
    this.#streams = { stdout: new Tail(limit), stderr: new Tail(limit) };
  }

  add(chunk: Chunk): void {
    this.#streams[chunk.stream].add(chunk.data);
    this.#hasGap ||= chunk.gap > 0;
  }

  result({ kind, ...outcome }: Outcome): Result {
    const tails = this.#streams;
    const [stdout, stderr] = [tails.stdout.bytes(), tails.stderr.bytes()];
    // Decoded on first use, since the output may be large and need not be text.
    let text: string | undefined, stderrText: string | undefined;
    const result: Result = {
      outcome: kind,
      ...outcome,
      stdout,
      stderr,
      truncated: this.#hasGap || tails.stdout.truncated || tails.stderr.truncated,
      get text() {
        return (text ??= decoder.decode(stdout));
      },
      get stderrText() {
        return (stderrText ??= decoder.decode(stderr));
      },
    };
    return showAs(result, withoutBytes);
  }
}

/** JSON would make a property of each byte, and a log would print numbers and no text. */
function withoutBytes(result: Result): object {
  const fields = Object.entries(result).filter(([, value]) => !ArrayBuffer.isView(value));
  return Object.fromEntries(fields);
}
