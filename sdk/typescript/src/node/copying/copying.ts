/** Copies files and directories between this machine and a sandbox. */

import { lstat, stat, symlink } from "node:fs/promises";
import { posix } from "node:path";
import { Call } from "../../calls/call.js";
import type { Session } from "../../calls/session.js";
import { ConflictError } from "../../errors.js";
import { reporting } from "../../files/content.js";
import type { DownloadOptions, UploadOptions } from "../../files/options.js";
import * as transfers from "../../files/transfers.js";
import { FileService } from "../../gen/sandmesh/v1/files_pb.js";
import { DOWNLOAD_TRIES } from "../../limits.js";
import type { Bytes, FileInfo, Transfer } from "../../records/index.js";
import * as files from "./local-files.js";
import { packEntries, walk } from "./packing.js";
import { Exclusions } from "./patterns.js";
import { toName } from "./tar.js";
import { Unpacker } from "./unpacking.js";

const { method } = FileService;

export async function upload(
  session: Session,
  local: string,
  path: string,
  options: UploadOptions,
): Promise<Transfer> {
  const { followSymlinks = true, user, parents, onProgress, signal } = options;
  const exclusions = new Exclusions(options.exclude);
  const status = await (followSymlinks ? stat : lstat)(local, { bigint: true });
  if (status.isDirectory() || status.isSymbolicLink()) {
    const choose = (names: string[], isDirectory: boolean) => {
      const keep = !exclusions.depth(names, isDirectory);
      return { keep, enter: keep };
    };
    const { dir, base } = posix.parse(path);
    const [into, entries] = status.isDirectory()
      ? [path, walk(local, choose, signal)]
      : [dir, [{ path: files.pathOf(local), name: toName(base), status }]];
    const { content, transfer } = await packEntries(entries, onProgress);
    const call = Call.to(method.writeArchive, { path: into, user, parents });
    await transfers.send(session, call, content, signal);
    return transfer;
  }
  files.requireRegular(local, status);
  const size = Number(status.size);
  const mode = transfers.octal(Number(status.mode) & 0o7777);
  const call = Call.to(method.writeFile, { path, user, parents, mode, modifyTime: status.mtime });
  const file = { pieces: () => files.readPieces(local, size), canRepeat: true, size };
  const content = reporting(file, (done) => onProgress?.(done, size));
  await transfers.send(session, call, content, signal);
  return { size, skipped: [] };
}

export async function download(
  session: Session,
  path: string,
  local: string,
  options: DownloadOptions,
): Promise<Transfer> {
  const { followSymlinks = true, user, signal } = options;
  const unpacker = new Unpacker(local, options);
  const info = await transfers.stat(session, path, options);
  if (info.type === "directory") {
    return unpacker.run((after) => {
      const resume = () => Call.to(method.readArchive, { path, user, after: after() });
      return transfers.receive(session, resume, signal);
    });
  }
  // A rename would put a file in the place of /dev/null.
  const present = await lstat(local).catch(files.except("ENOENT"));
  if (present && !present.isSymbolicLink()) files.requireRegular(local, present);
  if (info.type === "symlink" && !followSymlinks) {
    await files.replace(files.pathOf(local), (draft) => symlink(info.linkTarget, draft));
    return { size: 0, skipped: [] };
  }
  for (let tries = 1; ; tries++) {
    try {
      return { size: await downloadFile(session, path, local, options), skipped: [] };
    } catch (error) {
      if (!(error instanceof ConflictError) || tries === DOWNLOAD_TRIES) throw error;
    }
  }
}

async function downloadFile(
  session: Session,
  path: string,
  local: string,
  { user, signal, maxBytes = Infinity, onProgress }: DownloadOptions,
): Promise<number> {
  const steps = transfers.readFile(session, path, { user, signal });
  let done = 0;
  async function* content(total: number): AsyncGenerator<Bytes, void> {
    onProgress?.(0, total);
    for await (const step of steps) {
      if (!ArrayBuffer.isView(step)) continue;
      if ((done += step.length) > maxBytes) throw transfers.tooLarge(maxBytes);
      yield step;
      onProgress?.(done, Math.max(total, done));
    }
  }
  try {
    const { mode, size, modifyTime } = (await steps.next()).value as FileInfo;
    const time = Math.max(Number(modifyTime) / 1000 || 0, 0);
    await files.writeAtomically(files.pathOf(local), { mode, time }, content(size));
    return done;
  } finally {
    await steps.return();
  }
}
