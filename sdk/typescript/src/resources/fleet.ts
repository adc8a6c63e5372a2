/** The client's calls on workers, VMMs and quotas. All that changes them is for operators. */

import { signalOf, type Connection } from "../calls/connection.js";
import { Lister, toPage } from "../calls/paging.js";
import { QuotaService } from "../gen/sandmesh/v1/quotas_pb.js";
import { VmmService } from "../gen/sandmesh/v1/vmms_pb.js";
import { WorkerSchema, WorkerService } from "../gen/sandmesh/v1/workers_pb.js";
import { checked } from "../messages/checks.js";
import { maskPaths } from "../messages/fields.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions, CapacityOptions, EtagOptions } from "../options.js";
import type * as records from "../records/index.js";
import { Collection } from "./collection.js";

const workers = WorkerService.method;
const vmms = VmmService.method;
const quotas = QuotaService.method;

/** `client.workers`: each is named by its id or its host. Only listing them needs no operator. */
export class Workers extends Collection<records.Worker> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, workers.listWorkers, {}));
  }

  /** Stops placing new sandboxes on a worker. */
  async cordon(workerId: string, options?: CallOptions): Promise<records.Worker> {
    return this.connection.fetch(workers.cordonWorker, { workerId }, signalOf(options));
  }

  /** Lets a worker take sandboxes again, and ends its drain. */
  async uncordon(workerId: string, options?: CallOptions): Promise<records.Worker> {
    return this.connection.fetch(workers.uncordonWorker, { workerId }, signalOf(options));
  }

  /**
   * Cordons a worker and moves its sandboxes away.
   *
   * Resolves once nothing would be lost with the worker. An error says what is left, and why.
   */
  async drain(workerId: string, options: CapacityOptions = {}): Promise<records.Worker> {
    const { capacityTimeoutMs, signal } = checked(options, { capacityTimeoutMs: "amount" });
    const values = { workerId, capacityTimeoutMs };
    const done = await this.connection.operate(workers.drainWorker, values, WorkerSchema, signal);
    return toRecord(WorkerSchema, done);
  }

  /** Measures what is free on a worker's disk, and what uses it. */
  async disk(workerId: string, options?: CallOptions): Promise<records.WorkerDisk> {
    return this.connection.fetch(workers.getWorkerDisk, { workerId }, signalOf(options));
  }

  /** Drops a worker's caches, and returns what that freed. */
  async prune(workerId: string, options?: CallOptions): Promise<records.Pruned> {
    return this.connection.fetch(workers.pruneWorker, { workerId }, signalOf(options));
  }

  /** Permanently removes a worker that has stopped reporting. */
  async delete(workerId: string, options?: CallOptions): Promise<void> {
    await this.connection.call(workers.deleteWorker, { workerId }, signalOf(options));
  }
}

/** `client.vmms`: the VMM versions that sandboxes and snapshots depend on. */
export class Vmms extends Collection<records.Vmm> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, vmms.listVmms, {}));
  }

  /**
   * Stops restoring memory that a VMM saved, and returns what depends on that VMM.
   *
   * Nothing is deleted. With `validateOnly`, nothing changes at all.
   */
  async retire(
    name: string,
    options: CallOptions & { validateOnly?: boolean } = {},
  ): Promise<records.VmmRetirement> {
    const { validateOnly, signal } = checked(options, { validateOnly: "boolean" });
    return this.connection.fetch(vmms.retireVmm, { name, validateOnly }, signal);
  }

  /** Undoes `retire`. */
  async reinstate(name: string, options?: CallOptions): Promise<records.Vmm[]> {
    const reply = await this.connection.call(vmms.reinstateVmm, { name }, signalOf(options));
    return toPage(vmms.reinstateVmm.output, reply).items;
  }
}

/** `null` removes a limit. For templates, their names, builds and uploads, it is the default. */
export type QuotaChanges = { [Name in keyof records.QuotaAmounts]?: number | null };

/** `client.quota`: reads and sets a project's limits. */
export class Quotas {
  readonly #connection: Connection;

  /** @internal */
  constructor(connection: Connection) {
    this.#connection = connection;
  }

  /** Returns the limits and usage of this client's project, or for an operator, of `project`. */
  async get(options: CallOptions & { project?: string } = {}): Promise<records.Quota> {
    const { project, signal } = checked(options, { project: "string" });
    return project === undefined
      ? this.#connection.fetch(quotas.getQuota, {}, signal)
      : this.#connection.fetch(quotas.getProjectQuota, { projectId: project }, signal);
  }

  /** Changes the limits that are given. */
  async update(project: string, options: QuotaChanges & EtagOptions): Promise<records.Quota> {
    const limit = ["integer", "null"] as const;
    const { etag, signal, ...limits } = checked(options, {
      sandboxes: limit,
      activeSandboxes: limit,
      vcpus: limit,
      memoryMib: limit,
      diskMib: limit,
      snapshots: limit,
      templates: limit,
      templateNames: limit,
      builds: limit,
      uploads: limit,
      etag: "string",
    });
    const paths = maskPaths(limits, "limits.");
    if (!paths.length) return this.get({ project, signal });
    const values = { projectId: project, quota: { limits }, updateMask: { paths }, etag };
    return this.#connection.fetch(quotas.updateQuota, values, signal);
  }
}
