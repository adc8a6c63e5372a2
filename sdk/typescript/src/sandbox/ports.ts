/// <reference lib="esnext.disposable" preserve="true" />
/** Ways to a server in a sandbox. */

import type { SandmeshError } from "../errors.js";
import type { CallOptions } from "../options.js";
import type { Bytes } from "../records/index.js";

export interface PreviewOptions extends CallOptions {
  /** Lets anyone who has the URL open it. Otherwise only the first browser to open it can. */
  public?: boolean;
  /** The first page; `/` by default. */
  path?: string;
  /** How long it lasts: 24 hours by default, and at most. */
  ttlMs?: number;
}

/** A TCP connection into a sandbox. Iterating it reads until the server sends no more. */
export interface PortConnection extends AsyncIterable<Bytes>, AsyncDisposable {
  /** Waits for data. Gives `undefined` once the server sends no more. */
  read(): Promise<Bytes | undefined>;
  /** Sends all of `data`, and waits while the server is not reading. */
  write(data: string | Uint8Array): Promise<void>;
  /** Half-closes: the server reads to the end of what was written, and can still answer. */
  writeEof(): Promise<void>;
  /** Closes it. Written data gets a few seconds to arrive, and unread data is lost. */
  close(): Promise<void>;
  /** Resets it at once. So does the `signal` that was given to `connect`. */
  abort(): void;
}

export interface ForwardOptions extends CallOptions {
  /** By default, a free port. */
  localPort?: number;
  /** Where to listen; `127.0.0.1` by default. Whoever can reach it needs no token. */
  address?: string;
  /** Called with the error of a connection that failed, and was reset. */
  onError?: (error: SandmeshError) => unknown;
}

/** A local port whose connections go to a sandbox's. */
export interface Forward extends AsyncDisposable {
  readonly localPort: number;
  /** Stops listening, and resets what is open. So does the `signal` that was given to `forward`. */
  close(): Promise<void>;
}
