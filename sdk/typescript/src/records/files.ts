/** A sandbox's files, and how they change. */

export type FileType = "file" | "directory" | "symlink" | "fifo" | "socket" | "device";

/** The metadata of a file, directory or link in a sandbox. */
export interface FileInfo {
  name: string;
  /** Absolute. */
  path: string;
  type: FileType;
  size: number;
  /** Permissions, such as `0o644`. */
  mode: number;
  modifyTime?: Date;
  uid: number;
  gid: number;
  owner: string;
  group: string;
  linkTarget: string;
  /** Changes when the file is written or replaced. */
  etag: string;
  /** In hex. Set by `write`, and by `stat` with `checksum`. */
  sha256: string;
  /** From a `stat` that followed a link: the path that it led to. */
  realPath: string;
  /** The extended attributes named `user.*`. */
  attributes: Record<string, string>;
}

/** One change that a watch reports. */
export interface FileChange {
  /** After `"missed"`, changes may have gone unreported: look at `path` again. */
  kind: "created" | "modified" | "removed" | "moved" | "missed";
  path: string;
  oldPath: string;
  directory: boolean;
  /** For `"modified"`: its content is the same. */
  metadataOnly: boolean;
}

/** What `upload` or `download` did. */
export interface Transfer {
  /** Bytes of files' content. */
  size: number;
  /** FIFOs, devices and the like in a directory, which are not copied. */
  skipped: string[];
}

/** One path that was added, modified or deleted. */
export interface Change {
  /** Absolute. Bytes that are not UTF-8 appear as U+FFFD. */
  path: string;
  kind: "added" | "modified" | "deleted";
  /** As it is now, or as it was if it is deleted. So is `size`. */
  type: FileType;
  size: number;
  /** What differs, if it is modified. */
  aspects: ("type" | "content" | "mode" | "owner" | "xattrs")[];
  /** If asked for, a unified diff in git's format. Empty if there is no text to show. */
  diff: string;
  /** What the diff leaves out, such as a binary file's content or a new owner. */
  note: string;
  /** The exact path, percent-encoded. Only if it is not UTF-8. */
  escapedPath: string;
}

/** What differs on a sandbox's disk, by path. */
export interface Changes {
  changes: Change[];
  /** All of their diffs, as one patch. */
  diff: string;
  /** Whether there may be more. */
  truncated: boolean;
  /** Whether it is `truncated` because the guest did not flush its latest writes. */
  unflushed: boolean;
}
