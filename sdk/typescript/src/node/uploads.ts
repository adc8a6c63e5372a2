/**
 * Uploads file content over gRPC, verified by size and SHA-256, and resumes after a cut.
 *
 * The worker keeps an upload whose call was cut, and tells the next call how much it has. The
 * client keeps what the worker has yet to acknowledge, so even a pipe resumes.
 */

import { createHash } from "node:crypto";
import { create } from "@bufbuild/protobuf";
import { until, within, type Signal } from "../calls/aborting.js";
import type { Session } from "../calls/session.js";
import type { Attempt, Transport } from "../calls/transport.js";
import { UnavailableError } from "../errors.js";
import { join, type Content } from "../files/content.js";
import { HttpBodySchema } from "../gen/google/api/httpbody_pb.js";
import { FileService, type WriteEvent, type WriteResult } from "../gen/sandmesh/v1/files_pb.js";
import * as limits from "../limits.js";
import type { Digest, WriteCall } from "../platform.js";
import { openDuplex, type Duplex } from "./channel.js";

export function sha256(): Digest {
  const hash = createHash("sha256");
  return { update: (data) => hash.update(data), hex: () => hash.copy().digest("hex") };
}

export async function uploadResumably(
  session: Session,
  call: WriteCall,
  content: Content,
  signal: Signal,
): Promise<WriteResult> {
  const isSmall = content.size !== undefined && content.size <= limits.CHUNK_BYTES;
  Object.assign(call.request, isSmall ? await whole(content) : { resumable: true });
  const upload = new Upload(call, isSmall ? undefined : content);
  try {
    const transport = await session.open(signal);
    const attempt = (each: Attempt) => upload.attempt(transport, each);
    return await transport.retrying(session, signal, attempt, () => !upload.hasFailed);
  } catch (error) {
    if (call.sent && !isSmall) {
      const values = { writeRequestId: call.requestId };
      const cancel = (soon: Signal) => session.call(FileService.method.cancelWrite, values, soon);
      await within(limits.CANCEL_UPLOAD_MS, cancel).catch(() => undefined);
    }
    throw error;
  } finally {
    upload.close();
  }
}

/** Returns the fields that make the first request also the last. */
async function whole(content: Content) {
  const pieces = [];
  for await (const piece of content.pieces()) pieces.push(piece);
  const [data, digest] = [join(pieces), sha256()];
  digest.update(data);
  return { body: create(HttpBodySchema, { data }), ...last(data.length, digest) };
}

const last = (size: number, digest: Digest) => ({
  size: BigInt(size),
  sha256: digest.hex(),
  finish: true,
});

/** One upload, across all of its calls. It has no content if its first request has it all. */
class Upload {
  /** Whether another attempt would be no use. */
  hasFailed = false;
  readonly #call: WriteCall;
  readonly #content: Content | undefined;
  #source: Source | undefined;
  /** Where the present call began, and whether it has had anything to send. */
  #offset = 0;
  #hasSent = false;
  #fruitlessTries = 0;

  constructor(call: WriteCall, content: Content | undefined) {
    this.#call = call;
    this.#content = content;
    this.#source = content && new Source(content);
  }

  async attempt(transport: Transport, attempt: Attempt): Promise<WriteResult> {
    const { scope } = attempt;
    const duplex = openDuplex(transport, this.#call, attempt, scope.signal);
    if (!this.#content) duplex.finish();
    scope.abortAfter(limits.CALL_MS, transport.silence);
    for await (const reply of duplex) {
      scope.abortAfter(limits.STREAM_SILENCE_MS, transport.silence);
      attempt.heard(reply);
      if (reply.event.case === "result") return reply.event.value;
      if (reply.event.case === "accepted") {
        this.#goTo(Number(reply.received ?? 0));
        this.#sendRest(duplex, scope.signal).catch((error: unknown) => {
          this.hasFailed ||= !scope.signal.aborted;
          scope.close(error);
        });
      }
      // A worker that reports no count cannot resume, so nothing need be kept for it.
      this.#source?.acknowledge(Number(reply.received ?? Infinity));
    }
    throw new UnavailableError("the upload was cut");
  }

  close(): void {
    this.#source?.close();
  }

  /** Makes the call that has just been accepted send from `offset`. */
  #goTo(offset: number): void {
    if (this.#hasSent && offset <= this.#offset && ++this.#fruitlessTries >= limits.UPLOAD_TRIES) {
      this.#fail(`the upload was cut ${this.#fruitlessTries} times`);
    }
    if (this.#content && !this.#source?.has(offset)) {
      if (offset || !this.#content.canRepeat) {
        this.#fail("the upload was cut, and its data cannot be read again");
      }
      this.close();
      this.#source = new Source(this.#content);
    }
    [this.#offset, this.#hasSent] = [offset, !this.#content];
  }

  #fail(message: string): never {
    this.hasFailed = true;
    throw new UnavailableError(message);
  }

  async #sendRest(duplex: Duplex<WriteEvent>, signal: AbortSignal): Promise<void> {
    const [source, { input }] = [this.#source, this.#call.method];
    if (!source) return;
    for (let offset = this.#offset; ;) {
      const data = await source.chunkAt(offset, signal);
      this.#hasSent = true;
      const fields = data ? { body: { data } } : last(offset, source.digest);
      if (!(await duplex.send(create(input, fields)))) return;
      if (!data) return duplex.finish();
      offset += data.length;
    }
  }
}

/** Reads content once, and keeps each chunk until the worker has acknowledged it. */
class Source {
  readonly digest = sha256();
  readonly #unread: ReturnType<Content["pieces"]>;
  readonly #kept = new Map<number, Uint8Array>();
  #end = 0;
  #start = 0;
  #acknowledged = 0;
  #isExhausted = false;
  /** A call that was cut leaves its read to the next. One that failed stays, and fails that too. */
  #reading: Promise<void> | undefined;
  #onRoom: (() => void) | undefined;

  constructor(content: Content) {
    this.#unread = content.pieces();
  }

  /** Whether the content can be sent from `offset` on. */
  has(offset: number): boolean {
    return offset === this.#end || this.#kept.has(offset);
  }

  acknowledge(received: number): void {
    this.#acknowledged = received;
    this.#onRoom?.();
  }

  /** Returns the chunk that starts at `offset`, or nothing at the content's end. */
  async chunkAt(offset: number, signal: AbortSignal): Promise<Uint8Array | undefined> {
    while (offset === this.#end && !this.#isExhausted) {
      await until(signal, (this.#reading ??= this.#read()));
    }
    return this.#kept.get(offset);
  }

  close(): void {
    // Not awaited: a quiet source ends only when its pending read does.
    this.#unread.return().catch(() => undefined);
  }

  async #read(): Promise<void> {
    for (;;) {
      for (const [offset, { length }] of this.#kept) {
        if (offset >= this.#acknowledged) break;
        this.#kept.delete(offset);
        this.#start = offset + length;
      }
      if (this.#end - this.#start < limits.UPLOAD_WINDOW_BYTES) break;
      await new Promise<void>((resolve) => (this.#onRoom = resolve));
    }
    const { value: chunk } = await this.#unread.next();
    this.#reading = undefined;
    this.#isExhausted = !chunk;
    if (!chunk) return;
    this.digest.update(chunk);
    this.#kept.set(this.#end, chunk);
    this.#end += chunk.length;
  }
}
