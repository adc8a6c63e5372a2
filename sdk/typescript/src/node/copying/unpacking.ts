/** Safely unpacks a tar stream that the guest writes, and in which nothing is trusted. */

import { chmod, link, lstat, mkdir, stat, symlink, unlink, utimes } from "node:fs/promises";
import { join } from "../../files/content.js";
import type { DownloadOptions } from "../../files/options.js";
import { tooLarge, unsafeContent } from "../../files/transfers.js";
import * as limits from "../../limits.js";
import type { Transfer } from "../../records/index.js";
import { except, pathOf, replace, writeAtomically } from "./local-files.js";
import { Exclusions } from "./patterns.js";
import { BLOCK, padded, readExtended, readHeader, toText, type Member, type Name } from "./tar.js";

/** A download's bytes. Anything else among them says that it starts again, after `after()`. */
type Steps = AsyncGenerator<object, void>;

/** Thrown to drop a member that was cut, and to read a new archive from the same steps. */
class StartedAgain extends Error {}

/** On Windows these also separate directories, name drives and devices, and open other streams. */
const NOT_A_NAME =
  process.platform === "win32"
    ? /^$|[\0\\:]|[. ]$|~\d|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)/i
    : /^(\.\.)?$|\0/;

/** Splits a member's name. The copy keeps it from holding its whole header in memory. */
function namesOf(name: Name): Name[] {
  const names = Buffer.from(name, "latin1").toString("latin1").split("/");
  while (names.length > 1 && !names.at(-1)) names.pop();
  return names.filter((part) => part !== ".");
}

const quote = (name: Name) => JSON.stringify(toText(name.slice(0, 200)));

class Reader {
  readonly #steps: Steps;
  #unread: Uint8Array = new Uint8Array();

  constructor(steps: Steps) {
    this.#steps = steps;
  }

  async *pieces(size: number): AsyncGenerator<Uint8Array, void> {
    while (size) {
      if (!this.#unread.length && !(await this.fill())) {
        throw unsafeContent("the archive has no end");
      }
      const piece = this.#unread.subarray(0, size);
      this.#unread = this.#unread.subarray(piece.length);
      size -= piece.length;
      yield piece;
    }
  }

  async take(size: number): Promise<Buffer> {
    const pieces = [];
    for await (const piece of this.pieces(size)) pieces.push(piece);
    return Buffer.from(join(pieces).buffer);
  }

  /** Reads the next step. Returns false at the end of the download. */
  async fill(): Promise<boolean> {
    const { value } = await this.#steps.next();
    this.#unread = value instanceof Uint8Array ? value : new Uint8Array();
    if (value && value !== this.#unread) throw new StartedAgain();
    return value !== undefined;
  }
}

/** Extracts under `root`. It follows no link, so it writes nowhere else. */
export class Unpacker {
  readonly #root: string;
  readonly #options: DownloadOptions;
  readonly #exclusions: Exclusions;
  readonly #directories = new Map<Name, Pick<Member, "mode" | "time">>();
  readonly #transfer: Transfer = { size: 0, skipped: [] };
  /** The last whole member, after which a new stream starts. */
  #lastName: Name | undefined;
  #madeRoot: boolean | undefined;
  #members = 0;
  #nameBytes = 0;
  #discardedBytes = 0;

  constructor(root: string, options: DownloadOptions) {
    this.#root = root;
    this.#options = options;
    this.#exclusions = new Exclusions(options.exclude);
  }

  /** Unpacks what `open` gives, and opens it again when that is quicker than reading on. */
  async run(open: (after: () => Buffer | undefined) => Steps): Promise<Transfer> {
    const after = () => (this.#lastName ? Buffer.from(this.#lastName, "latin1") : undefined);
    this.#options.onProgress?.(0, undefined);
    while (!(await this.#readAll(open(after))));
    // Last and deepest first: filling a directory needs permission, and changes its time.
    for (const [name, { mode, time }] of [...this.#directories].sort(([a], [b]) =>
      a < b ? 1 : -1,
    )) {
      const path = pathOf(this.#root, name ? [name] : []);
      await chmod(path, mode & 0o777).catch(except("EPERM"));
      await utimes(path, time, time).catch(except("EPERM"));
    }
    return this.#transfer;
  }

  /** Returns whether it read the archive's end. Otherwise it needs a new stream. */
  async #readAll(steps: Steps): Promise<boolean> {
    const reader = new Reader(steps);
    try {
      for (;;) {
        try {
          return await this.#readArchive(reader);
        } catch (error) {
          if (!(error instanceof StartedAgain)) throw error;
        }
      }
    } finally {
      await steps.return();
    }
  }

  async #readArchive(reader: Reader): Promise<boolean> {
    let extended: Partial<Member> | undefined;
    for (let block; (block = await reader.take(BLOCK)).some(Boolean);) {
      const header = readHeader(block);
      if (header.type === "extended") {
        if (extended || header.size > limits.MAX_TAR_HEADER_BYTES) {
          throw unsafeContent("a member's header is too large");
        }
        extended = readExtended((await reader.take(padded(header.size))).subarray(0, header.size));
        continue;
      }
      const member = { ...header, ...extended };
      extended = undefined;
      const names = namesOf(member.name);
      const depth = this.#exclusions.depth(names.map(toText), member.type === "directory");
      if (depth) {
        if (!(await this.#discard(reader, member, names.slice(0, depth).join("/")))) return false;
      } else if (
        member.type === "hardLink" &&
        this.#exclusions.depth(namesOf(member.target).map(toText), false)
      ) {
        // Its content was discarded. A new stream has not sent that, so it sends a file.
        this.#count(0);
        return false;
      } else {
        await this.#add(reader, member);
        this.#lastName = member.name;
      }
    }
    await reader.take(BLOCK);
    if (await reader.fill()) throw unsafeContent("the archive goes on after its end");
    return true;
  }

  /** Drops a member that is `excluded` or is inside it. Returns false if there is too much. */
  async #discard(reader: Reader, member: Member, excluded: Name): Promise<boolean> {
    // The name that sorts next, so that a new stream starts after all that is inside.
    if (this.#lastName !== `${excluded}\0`) {
      [this.#lastName, this.#discardedBytes] = [`${excluded}\0`, 0];
      this.#count(0);
    }
    this.#discardedBytes += BLOCK + padded(member.size);
    if (this.#discardedBytes > limits.MAX_DISCARDED_BYTES) {
      this.#count(0);
      return false;
    }
    await reader.take(padded(member.size));
    return true;
  }

  /** Counts a member, also one that is not written, so that `maxBytes` ends an endless stream. */
  #count(size: number): void {
    const { maxBytes = Infinity } = this.#options;
    if (
      this.#transfer.size + size > maxBytes ||
      this.#members++ >= limits.UNCOUNTED_MEMBERS + maxBytes / BLOCK
    ) {
      throw tooLarge(maxBytes);
    }
  }

  async #add(reader: Reader, member: Member): Promise<void> {
    if (this.#madeRoot === undefined) {
      this.#madeRoot = !(await stat(this.#root).catch(except("ENOENT")))?.isDirectory();
      if (this.#madeRoot) await mkdir(this.#root);
    }
    const path = await this.#safePath(member.name);
    const name = namesOf(member.name).join("/");
    if (member.size && member.type !== "file") {
      throw unsafeContent(`${quote(name)} has a size that it cannot have`);
    }
    this.#count(member.size);
    if (member.type === "directory") return this.#addDirectory(path, name, member);
    if (!name) throw unsafeContent("the archive would replace its own directory");
    if (member.type === "file") return this.#addFile(reader, path, member);
    if (member.type === "symlink") {
      if (/^$|\0/.test(member.target)) throw unsafeContent(`the link ${quote(name)} has no target`);
      return replace(path, (draft) => symlink(Buffer.from(member.target, "latin1"), draft));
    }
    if (member.type === "hardLink") {
      const source = await this.#safePath(member.target);
      if (!(await lstat(source).catch(except("ENOENT")))?.isFile()) {
        throw unsafeContent(`${quote(name)} is a hard link to what is not a regular file`);
      }
      return replace(path, (draft) => link(source, draft));
    }
    this.#remember(name);
    this.#transfer.skipped.push(toText(name));
  }

  async #addFile(reader: Reader, path: Buffer, member: Member): Promise<void> {
    const { onProgress } = this.#options;
    let done = this.#transfer.size;
    async function* content() {
      for await (const piece of reader.pieces(member.size)) {
        yield piece;
        onProgress?.((done += piece.length), undefined);
      }
      await reader.take(padded(member.size) - member.size);
    }
    await writeAtomically(path, member, content());
    this.#transfer.size += member.size;
  }

  async #addDirectory(path: Buffer, name: Name, member: Member): Promise<void> {
    if (!name && !this.#madeRoot) return;
    this.#remember(name);
    const present = await lstat(path).catch(except("ENOENT"));
    // The link itself goes, and what it points to is untouched.
    if (present?.isSymbolicLink()) await unlink(path);
    const mode = (member.mode & 0o777) | 0o700;
    if (!present?.isDirectory()) await mkdir(path, mode);
    await chmod(path, mode).catch(except("EPERM"));
    this.#directories.set(name, { mode: member.mode, time: member.time });
  }

  #remember(name: Name): void {
    if (
      (this.#nameBytes += name.length) > limits.MAX_REMEMBERED_NAME_BYTES ||
      this.#directories.size + this.#transfer.skipped.length >= limits.MAX_LISTED_FILES
    ) {
      throw unsafeContent("the archive has too many directories and special files");
    }
  }

  /** Returns a member's local path, and refuses a name that could lead out of the root. */
  async #safePath(name: Name): Promise<Buffer> {
    const names = namesOf(name);
    if (names.some((part) => NOT_A_NAME.test(part))) {
      throw unsafeContent(`the name ${quote(name)} leads out of the directory`);
    }
    for (let depth = 1; depth < names.length; depth++) {
      // Asked of the filesystem each time, since it may not tell `a` from `A`.
      const above = await lstat(pathOf(this.#root, names.slice(0, depth))).catch(except("ENOENT"));
      if (above?.isSymbolicLink()) {
        throw unsafeContent(`the name ${quote(name)} leads through a link`);
      }
      if (!above?.isDirectory()) throw unsafeContent(`${quote(name)} comes before its directory`);
    }
    return pathOf(this.#root, names);
  }
}
