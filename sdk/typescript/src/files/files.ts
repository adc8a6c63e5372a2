/** `box.files`: reads, writes, lists, watches and copies a sandbox's files. */

import type { DescMessage, MessageShape } from "@bufbuild/protobuf";
import { Call, type Method } from "../calls/call.js";
import { PAGE, pages, toPage } from "../calls/paging.js";
import type { Session } from "../calls/session.js";
import { Stream } from "../calls/stream.js";
import { InvalidArgumentError, UnavailableError } from "../errors.js";
import { FileChangeSchema, FileInfoSchema, FileService } from "../gen/sandmesh/v1/files_pb.js";
import * as limits from "../limits.js";
import { checked, checkText, invalid } from "../messages/checks.js";
import { hasReason } from "../messages/status.js";
import type { Values } from "../messages/to-message.js";
import { toRecord } from "../messages/to-record.js";
import type { Data, Page, PageOptions } from "../options.js";
import { machineOf } from "../platform.js";
import type { Bytes, FileChange, FileInfo, Transfer } from "../records/index.js";
import { contentOf, join } from "./content.js";
import type * as opts from "./options.js";
import * as transfers from "./transfers.js";

const { method } = FileService;
const USER = { user: "string" } as const;
const PARENTS = { ...USER, parents: "boolean" } as const;
const RANGE = { ...USER, offset: "integer", length: "integer" } as const;
const READ = { ...RANGE, maxBytes: "amount" } as const;
const COPY = {
  ...USER,
  exclude: ["string", "list"],
  followSymlinks: "boolean",
  onProgress: "function",
} as const;

/**
 * Reads and changes one sandbox's files. Each call wakes a parked sandbox.
 *
 * A relative path starts where the user's commands do, and `~` is the user's home.
 */
export class Files {
  readonly #session: Session;

  /** @internal */
  constructor(session: Session) {
    this.#session = session;
  }

  /** Returns a file's content. For a large file, see `stream` and `download`. */
  async read(path: string, options: opts.ReadOptions = {}): Promise<Bytes> {
    const { maxBytes = limits.DEFAULT_MAX_READ_BYTES, ...range } = checked(options, READ);
    const pieces = [];
    let size = 0;
    for await (const piece of this.stream(path, range)) {
      if ((size += piece.length) > maxBytes) throw transfers.tooLarge(maxBytes);
      pieces.push(piece);
    }
    return join(pieces);
  }

  /** Returns a file's content as text, by default from UTF-8. Other bytes are an error. */
  async readText(
    path: string,
    options: opts.ReadOptions & { encoding?: string } = {},
  ): Promise<string> {
    const { encoding = "utf-8", ...rest } = checked(options, { ...READ, encoding: "string" });
    const bytes = await this.read(path, rest);
    try {
      return new TextDecoder(encoding, { fatal: true, ignoreBOM: true }).decode(bytes);
    } catch {
      throw invalid(
        "encoding",
        `the file cannot be read as ${encoding}; name another, or use read`,
      );
    }
  }

  /** Yields a file's content as it arrives. A cut read resumes, unless the file has changed. */
  stream(path: string, options: opts.RangeOptions = {}): Stream<Bytes> {
    const session = this.#session;
    return new Stream(checked(options, RANGE).signal, async function* (signal) {
      for await (const step of transfers.readFile(session, path, { ...options, signal })) {
        if (ArrayBuffer.isView(step)) yield step;
      }
    });
  }

  /**
   * Creates or replaces a file atomically. A replaced file keeps its owner and mode.
   *
   * In Node, an upload resumes after a broken connection. After a pause, suspend or fork it starts
   * again, which a stream or an iterator may not allow. In a browser it always starts again.
   */
  async write(path: string, data: Data, options: opts.WriteOptions = {}): Promise<FileInfo> {
    const shape = { ...PARENTS, mode: "integer", exclusive: "boolean" } as const;
    const { signal, mode, ...rest } = checked(options, shape);
    const call = Call.to(method.writeFile, { path, ...rest, mode: transfers.octal(mode) });
    const result = await transfers.send(this.#session, call, contentOf("data", data), signal);
    return { ...transfers.fileInfo(result), sha256: result.sha256 };
  }

  /** Returns a file's metadata. */
  async stat(path: string, options: opts.StatOptions = {}): Promise<FileInfo> {
    checked(options, { ...USER, followSymlinks: "boolean", checksum: "boolean" });
    return transfers.stat(this.#session, checkText("path", path), options);
  }

  /** Returns whether a path exists, following symbolic links. */
  async exists(path: string, options: opts.FileOptions = {}): Promise<boolean> {
    try {
      await this.stat(path, checked(options, USER));
      return true;
    } catch (error) {
      if (hasReason(error, "FILE_NOT_FOUND", "WRONG_FILE_TYPE")) return false;
      throw error;
    }
  }

  /** Returns a directory's entries, sorted by name. */
  async list(path = "", options: opts.FileOptions = {}): Promise<FileInfo[]> {
    const found = [];
    for await (const info of this.scan(path, options)) {
      if (found.push(info) > limits.MAX_LISTED_FILES) {
        const message = `the directory has over ${limits.MAX_LISTED_FILES} files; use scan`;
        throw new InvalidArgumentError(message, { reason: "LIMIT_EXCEEDED" });
      }
    }
    return found;
  }

  /** Yields a directory's entries like `list`, but fetches them as they are needed. */
  scan(path = "", options: opts.FileOptions = {}): Stream<FileInfo> {
    const page = (at: PageOptions) => this.page(path, { ...options, ...at });
    return new Stream(checked(options, USER).signal, async function* (signal) {
      let empty = 0;
      for await (const { items } of pages((at) => page({ ...at, signal }))) {
        empty = items.length ? 0 : empty + 1;
        if (empty > limits.MAX_EMPTY_PAGES) {
          throw transfers.unsafeContent("the listing goes on and has no files");
        }
        yield* items;
      }
    });
  }

  /** Returns one page of `list`. */
  async page(path = "", options: opts.FileOptions & PageOptions = {}): Promise<Page<FileInfo>> {
    const { signal, ...rest } = checked(options, { ...USER, ...PAGE });
    const reply = await this.#call(method.listFiles, { path, ...rest }, signal);
    return toPage(method.listFiles.output, reply);
  }

  /** Creates a directory, with `mode` `0o755` by default. `parents` acts as `mkdir -p`. */
  async mkdir(
    path: string,
    options: opts.ParentsOptions & { mode?: number } = {},
  ): Promise<FileInfo> {
    const { signal, mode, ...rest } = checked(options, { ...PARENTS, mode: "integer" });
    const values = { path, ...rest, mode: transfers.octal(mode) };
    return toRecord(FileInfoSchema, await this.#call(method.makeDirectory, values, signal));
  }

  /**
   * Moves or renames a file or directory. `destination` is the new path itself, never a directory
   * to move into. `overwrite` replaces a file or an empty directory that is there.
   */
  async move(
    path: string,
    destination: string,
    options: opts.ParentsOptions & { overwrite?: boolean } = {},
  ): Promise<FileInfo> {
    const { signal, ...rest } = checked(options, { ...PARENTS, overwrite: "boolean" });
    const values = { path, destination, ...rest };
    return toRecord(FileInfoSchema, await this.#call(method.moveFile, values, signal));
  }

  /**
   * Removes a file or directory, and never follows a symbolic link. `recursive` also removes a
   * directory's content. With `missingOk`, a missing path is no error.
   */
  async remove(
    path: string,
    options: opts.FileOptions & { recursive?: boolean; missingOk?: boolean } = {},
  ): Promise<void> {
    const shape = { ...USER, recursive: "boolean", missingOk: "boolean" } as const;
    const { signal, ...rest } = checked(options, shape);
    await this.#call(method.removeFile, { path, ...rest }, signal);
  }

  /**
   * Watches `path`, and with `recursive` every directory below it, until that path is removed.
   *
   * Use it in `for await`, or first await it, which resolves once the watch is in place. It does
   * not keep the sandbox from suspending.
   */
  watch(
    path = "",
    options: opts.WatchOptions = {},
  ): Promise<Stream<FileChange>> & AsyncIterable<FileChange> {
    const opening = this.#watch(path, options);
    return Object.assign(opening, {
      async *[Symbol.asyncIterator]() {
        yield* await opening;
      },
    });
  }

  async #watch(path: string, options: opts.WatchOptions): Promise<Stream<FileChange>> {
    const { signal, ...rest } = checked(options, { ...USER, recursive: "boolean" });
    const [session, call] = [this.#session, Call.to(method.watchFiles, { path, ...rest })];
    const changes = new Stream<FileChange>(signal, async function* (open) {
      for await (const { event } of session.follow(() => call, open)) {
        if (event.case === "end") return;
        if (event.case === "change") yield toRecord(FileChangeSchema, event.value);
        if (event.case === "watching") {
          const { path } = event.value;
          yield { kind: "missed", path, oldPath: "", directory: false, metadataOnly: false };
        }
      }
    });
    // The first attach has missed nothing.
    await changes.next();
    return changes;
  }

  /** In Node: copies a local file to `path`, or a local directory's content into it. */
  async upload(local: string, path: string, options: opts.UploadOptions = {}): Promise<Transfer> {
    checked(options, { ...COPY, ...PARENTS });
    const machine = machineOf(this.#session.connection.platform, "upload", "pass a File to write");
    const [from, to] = [checkText("local", local), checkText("path", path)];
    return machine.upload(this.#session, from, to, options);
  }

  /**
   * In Node: copies a file to `local`, or a directory's content into it.
   *
   * Whatever the sandbox sends, nothing but `local` and what is under it is written.
   */
  async download(
    path: string,
    local: string,
    options: opts.DownloadOptions = {},
  ): Promise<Transfer> {
    checked(options, { ...COPY, maxBytes: "amount" });
    const machine = machineOf(this.#session.connection.platform, "download", "use read or stream");
    const [from, to] = [checkText("path", path), checkText("local", local)];
    return machine.download(this.#session, from, to, options);
  }

  /** Unpacks a tar archive, plain or compressed, into the directory `path`. */
  async writeArchive(path: string, tar: Data, options: opts.ParentsOptions = {}): Promise<void> {
    const { signal, ...rest } = checked(options, PARENTS);
    const call = Call.to(method.writeArchive, { path: checkText("path", path), ...rest });
    await transfers.send(this.#session, call, contentOf("tar", tar), signal);
  }

  /** Yields a directory's content as a tar archive. The guest makes it, so it is untrusted. */
  streamArchive(path: string, options: opts.FileOptions = {}): Stream<Bytes> {
    const { signal, user } = checked(options, USER);
    const call = Call.to(method.readArchive, { path: checkText("path", path), user });
    const session = this.#session;
    return new Stream(signal, async function* (open) {
      let hasBegun = false;
      for await (const step of transfers.receive(session, () => call, open)) {
        if (ArrayBuffer.isView(step)) {
          hasBegun = true;
          yield step;
        } else if (hasBegun) {
          throw new UnavailableError("the archive was cut; try again");
        }
      }
    });
  }

  #call<I extends DescMessage, O extends DescMessage>(
    called: Method<I, O>,
    values: NoInfer<Values<I>>,
    signal: AbortSignal | undefined,
  ): Promise<MessageShape<O>> {
    return this.#session.call(called, values, signal, limits.FILE_CALL_MS);
  }
}
