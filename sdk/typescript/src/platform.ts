/** What differs between Node and a browser. Each entry point gives the client one of these. */

import type { Signal } from "./calls/aborting.js";
import type { Call, Channel } from "./calls/call.js";
import type { Endpoint } from "./calls/endpoint.js";
import type { Session } from "./calls/session.js";
import { ConfigurationError } from "./errors.js";
import type { Content } from "./files/content.js";
import type { DownloadOptions, UploadOptions } from "./files/options.js";
import type { WriteEventSchema, WriteResult } from "./gen/sandmesh/v1/files_pb.js";
import type { Transfer } from "./records/index.js";
import type { Forward, ForwardOptions, PortConnection } from "./sandbox/ports.js";

export type WriteCall = Call<typeof WriteEventSchema>;

/** A SHA-256 that is under way. */
export interface Digest {
  update(data: Uint8Array): void;
  /** Of the bytes so far. */
  hex(): string;
}

export interface Platform {
  endpoint: Endpoint;
  /** Used instead of the address in a session. */
  dataEndpoint: Endpoint | undefined;
  apiKey: string;
  /** What to do about a missing key. */
  keyAdvice: string;
  channel(endpoint: Endpoint): Channel;
  sha256(): Digest;
  /** Uploads content to where the request of `call` says, verified by size and SHA-256. */
  upload(session: Session, call: WriteCall, content: Content, signal: Signal): Promise<WriteResult>;
  /** Absent in a browser. */
  machine?: Machine;
}

/** What needs this machine's files or sockets. */
export interface Machine {
  upload(session: Session, local: string, path: string, options: UploadOptions): Promise<Transfer>;
  download(
    session: Session,
    path: string,
    local: string,
    options: DownloadOptions,
  ): Promise<Transfer>;
  connect(session: Session, signal: Signal): Promise<PortConnection>;
  forward(session: Session, options: ForwardOptions): Promise<Forward>;
  /** Reads the Dockerfile at `path`, or else in `context`, with the ignore file beside it. */
  readDockerfile(path: string | undefined, context?: string): { text: string; ignore?: string };
  /** Returns a file as it is, or a tar of a folder without what `ignore` excludes. */
  pack(path: string, field: string, ignore: string | undefined, signal: Signal): Promise<Content>;
}

export function machineOf(platform: Platform, need: string, advice: string): Machine {
  if (platform.machine) return platform.machine;
  const message = `${need} needs Node; in a browser, ${advice}`;
  throw new ConfigurationError(message, { reason: "UNSUPPORTED" });
}
