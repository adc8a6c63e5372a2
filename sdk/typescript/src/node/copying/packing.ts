/** Packs a local directory as a tar stream. */

import type { BigIntStats } from "node:fs";
import { lstat, readdir, readlink, stat } from "node:fs/promises";
import type { Signal } from "../../calls/aborting.js";
import { regroup, type Content } from "../../files/content.js";
import { CHUNK_BYTES } from "../../limits.js";
import type { Transfer } from "../../records/index.js";
import { except, pathOf, readPieces } from "./local-files.js";
import { BLOCK, padded, toText, writeHeader, type Name } from "./tar.js";

export interface Entry {
  path: Buffer;
  /** In the archive. */
  name: Name;
  /** With `bigint`, since an inode's number can be too large for a `number`. */
  status: BigIntStats;
}

/** Says whether to pack a path, and whether to look inside it. */
type Choose = (names: string[], isDirectory: boolean) => { keep: boolean; enter: boolean };

/** Yields what `choose` keeps of a directory, in order, and each directory before its content. */
export async function* walk(root: string, choose: Choose, signal: Signal): AsyncGenerator<Entry> {
  const pending: Name[][] = [[]];
  for (let names; (names = pending.pop());) {
    signal?.throwIfAborted();
    const path = pathOf(root, names);
    const status = await (names.length
      ? lstat(path, { bigint: true }).catch(except("ENOENT"))
      : stat(path, { bigint: true }));
    if (!status) continue;
    const { keep, enter } = choose(names.map(toText), status.isDirectory());
    if (keep) yield { path, name: [".", ...names].join("/"), status };
    if (enter && status.isDirectory()) {
      const children = await readdir(path, "latin1");
      for (const child of children.sort().reverse()) pending.push([...names, child]);
    }
  }
}

/**
 * Returns the tar of `entries`, without special files, and what copying it would transfer.
 *
 * It holds only their descriptions, and reads each file when its turn comes. `report` is called
 * with how many bytes of files' content have been read.
 */
export async function packEntries(
  entries: AsyncIterable<Entry> | Entry[],
  report?: (done: number, total: number) => unknown,
): Promise<{ content: Content; transfer: Transfer }> {
  const members: [Buffer, Parameters<typeof writeHeader>[0]][] = [];
  const transfer: Transfer = { size: 0, skipped: [] };
  const firstNames = new Map<string, Name>();
  let size = 2 * BLOCK;
  for await (const { path, name, status } of entries) {
    const [mode, time] = [Number(status.mode) & 0o7777, Number(status.mtimeMs) / 1000];
    const member: (typeof members)[0][1] = { name, type: "file", mode, time, size: 0, target: "" };
    const inode = `${status.dev}:${status.ino}`;
    if (status.isDirectory()) {
      member.type = "directory";
    } else if (status.isSymbolicLink()) {
      [member.type, member.target] = ["symlink", await readlink(path, "latin1")];
    } else if (!status.isFile()) {
      transfer.skipped.push(toText(name).replace(/^\.\//, ""));
      continue;
    } else if (firstNames.has(inode)) {
      [member.type, member.target] = ["hardLink", firstNames.get(inode) ?? ""];
    } else {
      if (status.nlink > 1) firstNames.set(inode, name);
      member.size = Number(status.size);
    }
    members.push([path, member]);
    transfer.size += member.size;
    size += writeHeader(member).length + padded(member.size);
  }

  async function* parts() {
    let done = 0;
    report?.(done, transfer.size);
    for (const [path, member] of members) {
      yield writeHeader(member);
      if (!member.size) continue;
      for await (const piece of readPieces(path, member.size)) {
        yield piece;
        report?.((done += piece.length), transfer.size);
      }
      yield new Uint8Array(padded(member.size) - member.size);
    }
    yield new Uint8Array(2 * BLOCK);
  }
  const pieces = () => regroup(parts(), CHUNK_BYTES);
  return { content: { pieces, canRepeat: true, size }, transfer };
}
