/** Sandboxes, their snapshots, and the operations and events that change them. */

import type { NetworkPolicy, SecretAttachment } from "./network.js";

export type State = "pending" | "running" | "paused" | "suspended" | "failed" | "deleted";
export type Isolation = "kvm" | "emulated";
export type IdleAction = "none" | "pause" | "suspend" | "delete";

/** A VM's shape: its vCPUs, memory and writable disk. */
export interface Resources {
  vcpus: number;
  memoryMib: number;
  /** On top of the template's files. */
  diskMib: number;
}

/** How fast a guest may use its host's disk and network. By default, as fast as is allowed. */
export interface RateLimits {
  /** Reads and writes together. */
  diskMibPerSecond?: number;
  diskOperationsPerSecond?: number;
  /** In each direction. */
  networkMibPerSecond?: number;
}

/** A sandbox's timers: for idleness, expiry and running time. */
export interface Lifecycle {
  idleTimeoutMs?: number;
  idleAction: IdleAction;
  wakeOnUse: boolean;
  expireTime?: Date;
  runTimeoutMs?: number;
  deleteOnRunTimeout: boolean;
  runEndTime?: Date;
  diskOnlyOnRunTimeout: boolean;
  wakeOnUseRunTimeoutMs?: number;
}

/** Why a sandbox, a build or an operation failed. */
export interface Failure {
  reason: string;
  message: string;
}

/** A sandbox's settings and state, as of one read. */
export interface SandboxInfo {
  id: string;
  alias: string;
  state: State;
  desiredState: State;
  ready: boolean;
  failure?: Failure;
  template: string;
  templateDigest: string;
  snapshot: string;
  resources: Resources;
  isolation?: Isolation;
  /** It may hold keys. In Node, `console.log` of the whole record masks them; JSON does not. */
  env: Record<string, string>;
  labels: Record<string, string>;
  annotations: Record<string, string>;
  networkPolicy: NetworkPolicy;
  secrets: SecretAttachment[];
  lifecycle: Lifecycle;
  parentId: string;
  workerId: string;
  createTime: Date;
  updateTime: Date;
  lastActiveTime?: Date;
  etag: string;
  cold: boolean;
  offline?: boolean;
  rateLimits?: RateLimits;
  /** `disk_full` while its worker has paused it for lack of disk. It then goes on by itself. */
  pauseCause: string;
}

/** A sandbox's CPU time, memory and disk use, measured from outside the guest. */
export interface Usage {
  cpuTimeMs: number;
  memoryBytes: number;
  diskBytes: number;
  measureTime: Date;
}

/** A sandbox's mean CPU use in one interval, and the most memory and disk that it had. */
export interface UsageSample {
  startTime: Date;
  intervalMs: number;
  /** Of all its vCPUs: from 0 to 100. */
  cpuPercent: number;
  memoryBytes: number;
  diskBytes: number;
  resources: Resources;
}

/** One change of a sandbox's state. */
export interface SandboxEvent {
  sequence: number;
  time: Date;
  sandboxId: string;
  state: State;
  previousState?: State;
  cause: string;
  labels: Record<string, string>;
}

/** A change that takes time, such as a create or a suspend. */
export interface Operation {
  name: string;
  done: boolean;
  failure?: Failure;
  verb: string;
  buildId: string;
  sandboxId: string;
  childIds: string[];
  createTime: Date;
  deadlineTime?: Date;
  endTime?: Date;
}

/** A sandbox's saved memory and disk, which new sandboxes can start from. */
export interface Snapshot {
  id: string;
  alias: string;
  sandboxId: string;
  labels: Record<string, string>;
  templateDigest: string;
  resources: Resources;
  sizeBytes: number;
  createTime: Date;
  offline: boolean;
  expireTime?: Date;
  diskOnly: boolean;
}
