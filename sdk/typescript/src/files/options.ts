/** The options of calls on files. */

import type { CallOptions } from "../options.js";

export interface FileOptions extends CallOptions {
  /** Who acts: a name or number, with an optional `:group`. By default, the template's user. */
  user?: string;
}

export interface ParentsOptions extends FileOptions {
  /** Creates missing directories above the destination. */
  parents?: boolean;
}

export interface RangeOptions extends FileOptions {
  /** Where to start. A negative offset counts from the end. */
  offset?: number;
  /** At most this many bytes. */
  length?: number;
}

export interface ReadOptions extends RangeOptions {
  /** More than this is an `InvalidArgumentError`; 256 MiB by default. */
  maxBytes?: number;
}

export interface WriteOptions extends ParentsOptions {
  /** Permissions. By default those of the file that is replaced, or else `0o644`. */
  mode?: number;
  /** Refuses to replace a file. */
  exclusive?: boolean;
}

export interface StatOptions extends FileOptions {
  /** True by default. */
  followSymlinks?: boolean;
  /** Also reads the file, to set `sha256`. */
  checksum?: boolean;
}

export interface WatchOptions extends FileOptions {
  recursive?: boolean;
}

export interface CopyOptions extends FileOptions {
  /** What to leave out of a directory: patterns as in `.gitignore`, or the text of such a file. */
  exclude?: string | readonly string[];
  /** Whether to follow the source itself, if it is a link. True by default. */
  followSymlinks?: boolean;
  /** Called with the bytes done, and the total if that is known. A retry may lower the count. */
  onProgress?: (done: number, total: number | undefined) => unknown;
}

export interface UploadOptions extends CopyOptions, ParentsOptions {}

export interface DownloadOptions extends CopyOptions {
  /** More than this is an `InvalidArgumentError`. By default, the guest chooses how much. */
  maxBytes?: number;
}
