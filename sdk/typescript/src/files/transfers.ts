/** Moves file content, verified by size and SHA-256. */

import { create } from "@bufbuild/protobuf";
import type { Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import type { Session } from "../calls/session.js";
import { InvalidArgumentError, SandmeshError } from "../errors.js";
import {
  FileInfoSchema,
  FileService,
  type ReadEventSchema,
  type ReadStart,
  type WriteResult,
} from "../gen/sandmesh/v1/files_pb.js";
import { FILE_CALL_MS } from "../limits.js";
import { invalid } from "../messages/checks.js";
import { addNote, hasReason } from "../messages/status.js";
import { toRecord } from "../messages/to-record.js";
import type { WriteCall } from "../platform.js";
import type { Bytes, FileInfo } from "../records/index.js";
import type { Content } from "./content.js";
import type { RangeOptions, StatOptions } from "./options.js";

export function tooLarge(maxBytes: number): SandmeshError {
  const message = `the content is larger than maxBytes, ${maxBytes}`;
  return new InvalidArgumentError(message, { reason: "LIMIT_EXCEEDED", field: "maxBytes" });
}

export function unsafeContent(problem: string): SandmeshError {
  const message = `refused what the sandbox sent: ${problem}`;
  return new SandmeshError(message, { reason: "UNSAFE_CONTENT" });
}

export function octal(mode: number | undefined): string | undefined {
  if (mode !== undefined && (mode < 0 || mode > 0o7777)) {
    throw invalid("mode", "expected permissions from 0 to 0o7777");
  }
  return mode?.toString(8).padStart(4, "0");
}

export function fileInfo({ file }: ReadStart | WriteResult): FileInfo {
  return toRecord(FileInfoSchema, file ?? create(FileInfoSchema));
}

export async function stat(session: Session, path: string, options: StatOptions) {
  const { user, checksum, followSymlinks = true, signal } = options;
  const values = { path, user, checksum, noFollow: !followSymlinks };
  const reply = await session.call(FileService.method.statFile, values, signal, FILE_CALL_MS);
  return toRecord(FileInfoSchema, reply);
}

export async function send(session: Session, call: WriteCall, content: Content, signal: Signal) {
  try {
    return await session.connection.platform.upload(session, call, content, signal);
  } catch (error) {
    if (hasReason(error, "FILE_NOT_FOUND") && !Reflect.get(call.request, "parents")) {
      addNote(error, "to make missing directories, pass parents: true");
    }
    throw error;
  }
}

/**
 * Yields a download's `ReadStart`, and then its verified bytes.
 *
 * After a cut it sends the request from `resume()`, and yields another `ReadStart`.
 */
export async function* receive(
  session: Session,
  resume: () => Call<typeof ReadEventSchema>,
  signal: Signal,
): AsyncGenerator<ReadStart | Bytes, void> {
  const { platform } = session.connection;
  let [digest, received] = [platform.sha256(), 0];
  for await (const { event, size, sha256 } of session.follow(resume, signal)) {
    if (event.case === "start") {
      [digest, received] = [platform.sha256(), 0];
      yield event.value;
    } else if (event.case === "body" || event.case === "end") {
      const data = event.case === "body" ? (event.value.data as Bytes) : new Uint8Array();
      digest.update(data);
      received += data.length;
      if (received !== Number(size) || digest.hex() !== sha256) {
        throw new SandmeshError("the download was damaged", { reason: "CHECKSUM_MISMATCH" });
      }
      if (event.case === "end") return;
      yield data;
    }
  }
}

/** Yields a file's metadata, and then its bytes. It resumes after a cut, unless the file changed. */
export async function* readFile(
  session: Session,
  path: string,
  options: RangeOptions,
): AsyncGenerator<FileInfo | Bytes, void> {
  const { user, signal } = options;
  let { offset = 0, length } = options;
  let etag: string | undefined;
  const resume = () => Call.to(FileService.method.readFile, { path, user, offset, length, etag });
  for await (const step of receive(session, resume, signal)) {
    if ("$typeName" in step) {
      [offset, etag] = [Number(step.offset), step.file?.etag];
      yield fileInfo(step);
    } else {
      offset += step.length;
      if (length !== undefined) length -= step.length;
      yield step;
    }
  }
}
