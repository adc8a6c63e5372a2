/** Reads users' text files as they really save them. */

import { closeSync, openSync, readSync } from "node:fs";
import { MAX_TEXT_FILE_BYTES } from "../limits.js";

export function hasCode(error: unknown, ...codes: string[]): boolean {
  return codes.includes((error as NodeJS.ErrnoException | undefined)?.code ?? "");
}

/** Reads UTF-8 or UTF-16, with plain newlines and no byte order mark. A pipe will do. */
export function readSaved(path: string, maxBytes = MAX_TEXT_FILE_BYTES): string {
  const buffer = Buffer.allocUnsafe(maxBytes + 1);
  const file = openSync(path, "r");
  let size = 0;
  try {
    for (let read; (read = readSync(file, buffer.subarray(size)));) size += read;
  } finally {
    closeSync(file);
  }
  if (size > maxBytes) throw new Error(`it is larger than ${maxBytes / 1024} KiB`);
  const [first, second] = buffer.subarray(0, size);
  const isLittle = (first === 0xff && second === 0xfe) || second === 0;
  const isBig = (first === 0xfe && second === 0xff) || first === 0;
  const encoding = isLittle ? "UTF-16LE" : isBig ? "UTF-16BE" : "UTF-8";
  let text;
  try {
    text = new TextDecoder(encoding, { fatal: true }).decode(buffer.subarray(0, size));
  } catch {
    // A legacy code page could only be guessed.
    throw new Error(`it is not ${encoding}; save it as UTF-8`);
  }
  if (text.includes("\0")) throw new Error("it has NUL bytes; save it as UTF-8");
  return text.replace(/\r\n?/g, "\n");
}

/** Like `readSaved`, but gives `undefined` if there is no such file. */
export function readIfThere(path: string, maxBytes?: number): string | undefined {
  try {
    return readSaved(path, maxBytes);
  } catch (error) {
    if (hasCode(error, "ENOENT", "ENOTDIR")) return undefined;
    throw error;
  }
}
