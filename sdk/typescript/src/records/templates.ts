/** Templates and their builds. */

import type { Failure, Resources } from "./sandboxes.js";

/** The command that a template has running in every new sandbox, and its readiness probe. */
export interface StartCommand {
  argv: string[];
  readyPort: number;
  readyPath: string;
  readyArgv: string[];
  readyTimeoutMs?: number;
}

/** One Dockerfile instruction of a build. */
export interface BuildStep {
  instruction: string;
  line: number;
  ran: boolean;
  digest: string;
}

/** What a template was built from, and by whom. */
export interface Provenance {
  kind: "image" | "archive" | "dockerfile" | "sandbox";
  source: string;
  sourceDigest: string;
  contextDigest: string;
  steps: BuildStep[];
  builder: string;
  buildId: string;
}

/** The template digests that new sandboxes may use, if it is `enforced`. */
export interface TemplateRestriction {
  enforced: boolean;
  digests: string[];
  etag: string;
}

/** An image's `HEALTHCHECK`, which is only recorded. */
export interface HealthCheck {
  test: string[];
  intervalMs?: number;
  timeoutMs?: number;
  startPeriodMs?: number;
  startIntervalMs?: number;
  retries: number;
}

/** The disk and defaults that a sandbox starts from. */
export interface Template {
  name: string;
  /** Empty for a built-in template until its first use builds it. */
  digest: string;
  user: string;
  cwd: string;
  env: Record<string, string>;
  sizeBytes: number;
  createTime?: Date;
  entrypoint: string[];
  cmd: string[];
  labels: Record<string, string>;
  exposedPorts: string[];
  volumes: string[];
  healthCheck?: HealthCheck;
  stopSignal: string;
  onBuild: string[];
  start?: StartCommand;
  /** Absent for a built-in template. */
  provenance?: Provenance;
  resources: Resources;
  /** The build that `name` was given to. `NAME:BUILD_ID` names that build's template. */
  buildId: string;
}

/** One attempt to build a template. */
export interface Build {
  id: string;
  names: string[];
  state: "reserved" | "running" | "succeeded" | "failed";
  resources?: Partial<Resources>;
  digest: string;
  failure?: Failure;
  createTime?: Date;
  endTime?: Date;
}
