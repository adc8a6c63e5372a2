/** Reads and writes the caller's own files, for uploads and downloads. */

import { constants, type PathLike, type Stats } from "node:fs";
import { open, rename, rm, type FileHandle } from "node:fs/promises";
import { dirname } from "node:path";
import { randomId } from "../../calls/call.js";
import { ConflictError, StateError } from "../../errors.js";
import { CHUNK_BYTES } from "../../limits.js";
import type { Bytes } from "../../records/index.js";
import { hasCode } from "../text-files.js";
import type { Name } from "./tar.js";

const ZEROS = Buffer.alloc(CHUNK_BYTES);
/** A shorter run of zeros would not free a block. */
const SHORTEST_HOLE_BYTES = 4096;

/** Returns the path of `names` under `root`, as bytes. */
export function pathOf(root: string, names: readonly Name[] = []): Buffer {
  const rest = names.map((name) => `/${name}`).join("");
  return Buffer.concat([Buffer.from(root), Buffer.from(rest, "latin1")]);
}

/** Returns a rejection handler that ignores the system's errors with these codes. */
export function except(...codes: string[]): (error: unknown) => undefined {
  return (error) => {
    if (!hasCode(error, ...codes)) throw error;
  };
}

export function requireRegular(path: PathLike, status: Pick<Stats, "isFile">): void {
  if (!status.isFile()) {
    const message = `${path.toString()} is not a regular file`;
    throw new StateError(message, { reason: "WRONG_FILE_TYPE" });
  }
}

/** Yields a file's first `size` bytes. It never blocks on a FIFO that has replaced the file. */
export async function* readPieces(path: PathLike, size: number): AsyncGenerator<Bytes, void> {
  const file = await open(path, constants.O_RDONLY | constants.O_NONBLOCK);
  try {
    requireRegular(path, await file.stat());
    while (size) {
      const piece = new Uint8Array(Math.min(size, CHUNK_BYTES));
      const { bytesRead } = await file.read(piece);
      if (!bytesRead) {
        const message = `${path.toString()} was cut short while it was being read`;
        throw new ConflictError(message, { reason: "ETAG_MISMATCH" });
      }
      size -= bytesRead;
      yield piece.subarray(0, bytesRead);
    }
  } finally {
    await file.close();
  }
}

/** Has `make` create something beside `path`, and renames that to it. No link is followed. */
export async function replace(path: Buffer, make: (draft: Buffer) => Promise<void>) {
  const folder = dirname(path.toString("latin1"));
  // Not `join`, which would resolve a `..` in the folder without regard to links.
  const draft = Buffer.from(`${folder}/.sandmesh-draft-${randomId()}`, "latin1");
  try {
    await make(draft);
    await rename(draft, path);
  } finally {
    await rm(draft, { force: true });
  }
}

/** Replaces a file atomically. A long run of zeros becomes a hole. `time` is in seconds. */
export function writeAtomically(
  path: Buffer,
  { mode, time }: { mode: number; time: number },
  pieces: AsyncIterable<Uint8Array>,
): Promise<void> {
  return replace(path, async (draft) => {
    const file = await open(draft, "wx", 0o600);
    try {
      await file.truncate(await fill(file, pieces));
      // Never set-user-ID: here that would be the caller's id, on the guest's program.
      await file.chmod(mode & 0o777);
      await file.utimes(time, time);
    } finally {
      await file.close();
    }
  });
}

async function fill(file: FileHandle, pieces: AsyncIterable<Uint8Array>): Promise<number> {
  let size = 0;
  for await (const piece of pieces) {
    const { length } = piece;
    const isHole = length >= SHORTEST_HOLE_BYTES && ZEROS.subarray(0, length).equals(piece);
    for (let done = isHole ? length : 0; done < length;) {
      done += (await file.write(piece, done, length - done, size + done)).bytesWritten;
    }
    size += length;
  }
  return size;
}
