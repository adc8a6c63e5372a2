/** The options of a template's build. */

import type { Command } from "../commands/options.js";
import type { CallOptions, PolicyOptions, RegistryLogin } from "../options.js";
import type { Resources } from "../records/index.js";

export interface DockerfileOptions extends CallOptions {
  /** The files that a Dockerfile may copy: in Node the path of a folder or a tar, or a tar. */
  context?: string | Blob;
  /** A Dockerfile's text. By default, the `Dockerfile` in the folder `context`. */
  dockerfile?: string;
  /** In Node: a file to read `dockerfile` from. */
  dockerfilePath?: string;
  /** Values for the Dockerfile's `ARG`s. */
  buildArgs?: Readonly<Record<string, string>>;
  /** The stage to build; by default, the last. */
  target?: string;
  /** Values for `RUN --mount=type=secret`, by id. They are masked in the log. */
  secrets?: Readonly<Record<string, string | Uint8Array>>;
}

/**
 * Give one source: `image`, `archive`, `sandbox`, or a Dockerfile.
 *
 * The policy is that of the `RUN` steps, and the size that of their VM. The size also becomes the
 * default of the template's sandboxes.
 */
export interface BuildOptions extends DockerfileOptions, PolicyOptions, Partial<Resources> {
  /** An image in a registry, such as `python:3.13-slim`. */
  image?: string;
  /** A `docker save` file or an OCI layout: in Node the path of a folder or a tar, or a tar. */
  archive?: string | Blob;
  /** The id or alias of a sandbox whose files become the template. */
  sandbox?: string;
  /** For the registry of `image`. */
  login?: RegistryLogin;
  /** For other registries, by `host` or `host:port`. */
  logins?: Readonly<Record<string, RegistryLogin>>;
  /** A command to have running in every new sandbox. `true` means the image's own. */
  start?: Command | boolean;
  /** `start` is ready when something listens on this port. */
  readyPort?: number;
  /** `start` is ready when a GET of this path on `readyPort` succeeds. */
  readyPath?: string;
  /** `start` is ready when this command exits with 0. */
  readyCommand?: Command;
  /** How long `start` may take to be ready; 60 seconds by default. */
  readyTimeoutMs?: number;
  /** Runs every step again. */
  noCache?: boolean;
  /** More names to point at the result. */
  extraNames?: readonly string[];
  /** For the whole build; 1 hour by default. */
  timeoutMs?: number;
  /** Called with each piece of the build's log. */
  onLog?: (text: string) => unknown;
}
