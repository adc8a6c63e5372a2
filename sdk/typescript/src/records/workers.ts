/** Workers, their disks and their VMMs. */

import type { Isolation } from "./sandboxes.js";

/** What a worker can hold, or has allocated. */
export interface Capacity {
  sandboxes: number;
  vcpus: number;
  memoryMib: number;
  diskMib: number;
}

/** A service that runs sandboxes on one node, with its health and capacity. */
export interface Worker {
  id: string;
  healthy: boolean;
  problem: string;
  isolation?: Isolation;
  driver: string;
  driverVersion: string;
  driverReason: string;
  capacity: Capacity;
  allocated: Capacity;
  heartbeatTime?: Date;
  cordoned: boolean;
  draining: boolean;
  sharedStore: boolean;
  host: string;
}

/** How much of a worker's disk one kind of data takes. */
export interface DiskUse {
  kind: string;
  sizeBytes: number;
}

/** How much of its worker's disk a sandbox takes. Deleting it frees `exclusiveBytes`. */
export interface SandboxDiskUse {
  sandboxId: string;
  sizeBytes: number;
  exclusiveBytes: number;
}

/** A worker's disk: what is free, how much of that is kept back, and what uses the rest. */
export interface WorkerDisk {
  workerId: string;
  volume: string;
  freeBytes: number;
  reserveBytes: number;
  uses: DiskUse[];
  largestSandboxes: SandboxDiskUse[];
  heldSandboxes: number;
}

/** What dropping a worker's caches freed, by kind. */
export interface Pruned {
  workerId: string;
  freed: DiskUse[];
}

/** A VMM version, with counts of the sandboxes and snapshots that depend on it. */
export interface Vmm {
  name: string;
  runningSandboxes: number;
  suspendedSandboxes: number;
  snapshots: number;
  isDefault: boolean;
  retired: boolean;
}

/** A sandbox or snapshot that depends on a VMM version. */
export interface VmmDependent {
  id: string;
  projectId: string;
  kind: "running" | "suspended" | "snapshot";
}

/** The VMM versions that a `retire` covers, and what depends on them. */
export interface VmmRetirement {
  vmms: Vmm[];
  /** The first 100 of each kind. `vmms` counts them all. */
  dependents: VmmDependent[];
}
