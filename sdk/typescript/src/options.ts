/** The options and results that many calls share. */

import type { NetworkPolicy, Rule } from "./records/index.js";

export interface CallOptions {
  /** Stops the call, which then rejects with the signal's reason. */
  signal?: AbortSignal;
}

export interface EtagOptions extends CallOptions {
  /** The `etag` that was last read. If another change came first, it is a `ConflictError`. */
  etag?: string;
}

export interface CapacityOptions extends CallOptions {
  /** How long to wait for room before a `CapacityError`. By default, not at all. */
  capacityTimeoutMs?: number;
}

export interface PageOptions extends CallOptions {
  /** 100 by default, and at most 500. A page may end early. */
  pageSize?: number;
  /** The `nextPageToken` of the page before. */
  pageToken?: string;
}

/** One page of a list. */
export interface Page<T> {
  items: T[];
  /** Absent on the last page. */
  nextPageToken?: string;
}

/** Labels that must all match. `null` matches any value. */
export type LabelFilter = Readonly<Record<string, string | null>>;

/** A network policy. With none of these, the project's policy `default` applies, or deny-all. */
export interface PolicyOptions {
  /** A named policy, or a whole one. */
  policy?: string | Partial<NetworkPolicy>;
  /** Short rules, such as `*.example.com`. An empty list denies everything. */
  allow?: readonly string[];
  /** Short rules that override any allow. */
  deny?: readonly string[];
  /** Rules in full form. */
  rules?: readonly Rule[];
  /** Allows any public destination that no rule denies. */
  allowPublic?: boolean;
}

/** A login for a registry of images. */
export interface RegistryLogin {
  username: string;
  password: string;
}

/** For a template that is built on first use. */
export interface FirstUseOptions {
  /** An image in a registry, such as `python:3.13-slim`. Its first use needs `templates` scope. */
  image?: string;
  /** For the registry of `image`. */
  login?: RegistryLogin;
  /** Looks the tag of `image` up again. Otherwise only its first use does. */
  refresh?: boolean;
  /** Called with each piece of the log, if the template has to be built first. */
  onLog?: (text: string) => unknown;
}

/** Bytes to send. Text is sent as UTF-8. A Node `Readable` is an `AsyncIterable`. */
export type Data =
  | string
  | Uint8Array
  | ArrayBuffer
  | Blob
  | ReadableStream<Uint8Array>
  | Iterable<Uint8Array | string>
  | AsyncIterable<Uint8Array | string>;
