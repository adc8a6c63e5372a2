/** Turns whatever a caller gives as data into pieces of bytes. */

import { CHUNK_BYTES } from "../limits.js";
import { checkText, invalid } from "../messages/checks.js";
import type { Data } from "../options.js";
import type { Bytes } from "../records/index.js";

/** Bytes to send. */
export interface Content {
  /** Gives them from their start, in pieces that nobody changes later. None is empty or large. */
  pieces(): AsyncGenerator<Bytes, void>;
  /** Whether `pieces` may be called again. */
  canRepeat: boolean;
  size?: number;
  /** The same bytes, if the caller gave them so. A browser sends it without reading it in. */
  blob?: Blob;
}

const encoder = new TextEncoder();

/** Returns text as UTF-8, or a view of bytes. Other realms' arrays fail `instanceof`. */
export function toBytes(field: string, data: unknown): Uint8Array {
  if (typeof data === "string") return encoder.encode(checkText(field, data));
  if (ArrayBuffer.isView(data)) {
    return new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
  }
  if (data instanceof ArrayBuffer) return new Uint8Array(data);
  throw invalid(field, `expected bytes or text, not ${data === null ? "null" : typeof data}`);
}

/** Yields copies of the parts of `bytes`, since their owner may use the array again. */
export function* split(bytes: Uint8Array, size: number): Generator<Bytes, void> {
  for (let start = 0; start < bytes.length; start += size) yield bytes.slice(start, start + size);
}

export function join(pieces: readonly Uint8Array[]): Bytes {
  const whole = new Uint8Array(pieces.reduce((size, piece) => size + piece.length, 0));
  let offset = 0;
  for (const piece of pieces) {
    whole.set(piece, offset);
    offset += piece.length;
  }
  return whole;
}

/** Gathers pieces into ones of exactly `size`, and a last that may be shorter. */
export async function* regroup(
  pieces: AsyncIterable<Uint8Array>,
  size: number,
): AsyncGenerator<Bytes, void> {
  let group = new Uint8Array(size);
  let filled = 0;
  for await (let piece of pieces) {
    while (piece.length) {
      const taken = piece.subarray(0, size - filled);
      group.set(taken, filled);
      filled += taken.length;
      piece = piece.subarray(taken.length);
      if (filled === size) {
        yield group;
        [group, filled] = [new Uint8Array(size), 0];
      }
    }
  }
  if (filled) yield group.subarray(0, filled);
}

export function contentOf(field: string, data: Data): Content {
  if (data instanceof Blob) {
    return { pieces: () => slices(data), canRepeat: true, size: data.size, blob: data };
  }
  if (typeof data === "object" && data !== null && !ArrayBuffer.isView(data)) {
    if ("getReader" in data) return readOnce(field, () => iterate(data));
    // A Node stream that fails before its first read would end the program. That read throws it.
    (data as { on?: (event: string, listener: () => void) => void }).on?.("error", () => undefined);
    if (Symbol.asyncIterator in data) return readOnce(field, () => data[Symbol.asyncIterator]());
    if (Symbol.iterator in data) {
      return { pieces: () => piecesOf(field, data), canRepeat: Array.isArray(data) };
    }
  }
  const bytes = toBytes(field, data);
  return { pieces: () => piecesOf(field, [bytes]), canRepeat: true, size: bytes.length };
}

async function* piecesOf(
  field: string,
  source: Iterable<unknown> | AsyncIterable<unknown>,
): AsyncGenerator<Bytes, void> {
  for await (const piece of source) yield* split(toBytes(field, piece), CHUNK_BYTES);
}

/** Returns content whose source is told at once when its reader stops, even during a read. */
function readOnce(field: string, open: () => AsyncIterator<unknown>): Content {
  let source: AsyncIterator<unknown> | undefined;
  const pieces = piecesOf(field, { [Symbol.asyncIterator]: () => (source = open()) });
  const end = pieces.return.bind(pieces);
  // A generator's own would first wait for the read, which on a quiet source is for ever.
  pieces.return = async () => {
    await source?.return?.();
    return end();
  };
  return { pieces: () => pieces, canRepeat: false };
}

/** Returns the same content, which calls `report` with how much of it has been taken. */
export function reporting(content: Content, report: (done: number) => unknown): Content {
  async function* pieces() {
    let done = 0;
    report(done);
    for await (const piece of content.pieces()) {
      yield piece;
      report((done += piece.length));
    }
  }
  return { ...content, pieces };
}

async function* slices(blob: Blob): AsyncGenerator<Bytes, void> {
  for (let start = 0; start < blob.size; start += CHUNK_BYTES) {
    yield new Uint8Array(await blob.slice(start, start + CHUNK_BYTES).arrayBuffer());
  }
}

/** Safari cannot iterate a `ReadableStream`. */
function iterate(stream: ReadableStream<Uint8Array>): AsyncIterator<unknown> {
  const reader = stream.getReader();
  return {
    next: () => reader.read(),
    return: async () => ({ done: true, value: await reader.cancel() }),
  };
}
