/// <reference lib="esnext.disposable" preserve="true" />
/** The handle on a sandbox, with its lifecycle. Its bases have its commands and its network. */

import { EmptySchema } from "@bufbuild/protobuf/wkt";
import { Call } from "../calls/call.js";
import { signalOf, type Connection } from "../calls/connection.js";
import { toPage } from "../calls/paging.js";
import { OwnSession } from "../calls/session.js";
import { NotFoundError } from "../errors.js";
import { ChangeService } from "../gen/sandmesh/v1/changes_pb.js";
import * as pb from "../gen/sandmesh/v1/sandboxes_pb.js";
import { SnapshotSchema, SnapshotService } from "../gen/sandmesh/v1/snapshots_pb.js";
import { CHANGES_MS } from "../limits.js";
import { checked } from "../messages/checks.js";
import { maskPaths } from "../messages/fields.js";
import { pick, SIZE } from "../messages/parts.js";
import { errorFromStatus, ignoring } from "../messages/status.js";
import { toRecord } from "../messages/to-record.js";
import type { CallOptions, CapacityOptions } from "../options.js";
import type * as records from "../records/index.js";
import { createCall, creating, snapshotId, TIMERS } from "./creation.js";
import { NetworkedSandbox } from "./network.js";
import type * as opts from "./options.js";

const { method } = pb.SandboxService;
const CAPACITY = { capacityTimeoutMs: "amount" } as const;

/** A handle on a sandbox. Each change resolves when it has taken effect. */
export class Sandbox extends NetworkedSandbox implements AsyncDisposable {
  #isOwned = false;

  /** @internal */
  static async create(connection: Connection, options: opts.CreateOptions): Promise<Sandbox> {
    const call = createCall(options);
    const { image, template = "base", signal } = options;
    const onLog = image || template !== "base" ? options.onLog : undefined;
    const login = await connection.credential.login(signal);
    return creating(connection, call, { onLog, signal }, async (operation) => {
      const ready = await connection.resultOf(operation, pb.SandboxSchema, signal);
      const sandbox = Sandbox.#made(connection, ready, login);
      sandbox.#isOwned = true;
      return sandbox;
    });
  }

  static #made(connection: Connection, made: pb.Sandbox, login: string): Sandbox {
    const session = new OwnSession(connection, made.id);
    if (made.session?.id) session.adopt(made.session, login);
    return new Sandbox(connection, toRecord(pb.SandboxSchema, made), session);
  }

  /** Deletes the sandbox if `client.create` made this handle, and otherwise does nothing. */
  async [Symbol.asyncDispose](): Promise<void> {
    if (this.#isOwned) await this.delete();
  }

  /** Stops execution and keeps memory resident. */
  async pause(options?: CallOptions): Promise<void> {
    await this.change(method.pauseSandbox, {}, signalOf(options));
  }

  /**
   * Saves memory, disk and output as a snapshot, and releases the VM.
   *
   * `diskOnly` drops the memory and the running commands. Only `wake` then starts the sandbox, by
   * booting its disk.
   */
  async suspend(options: CallOptions & { diskOnly?: boolean } = {}): Promise<void> {
    const { diskOnly, signal } = checked(options, { diskOnly: "boolean" });
    await this.change(method.suspendSandbox, { diskOnly }, signal);
  }

  /** Resumes a paused or suspended sandbox. */
  async wake(options: CapacityOptions = {}): Promise<void> {
    const { capacityTimeoutMs, signal } = checked(options, CAPACITY);
    await this.change(method.wakeSandbox, { capacityTimeoutMs }, signal);
  }

  /**
   * Boots the sandbox again from its disk. Memory and running commands are lost.
   *
   * It can change the size, though a disk cannot shrink. A refused size leaves it as it was.
   */
  async restart(options: CapacityOptions & Partial<records.Resources> = {}): Promise<void> {
    const { capacityTimeoutMs, signal } = checked(options, { ...CAPACITY, ...SIZE });
    const values = { resources: pick(options, SIZE), capacityTimeoutMs };
    await this.change(method.restartSandbox, values, signal);
  }

  /**
   * Gives the sandbox a snapshot's memory, running commands and files, and runs it.
   *
   * It keeps its id, its previews, and its current policy and secrets. Commands that began after
   * the snapshot end as `"lost"`. If this fails, the sandbox is as it was.
   */
  async rollback(
    snapshot: string | records.Snapshot,
    options: CapacityOptions = {},
  ): Promise<void> {
    const { capacityTimeoutMs, signal } = checked(options, CAPACITY);
    const values = { snapshotId: snapshotId("snapshot", snapshot), capacityTimeoutMs };
    await this.change(method.rollbackSandbox, values, signal);
    this.forgetShell();
  }

  /** Deletes the sandbox in any state. One that is already gone is no error. */
  async delete(options?: CallOptions): Promise<void> {
    await this.connection
      .operate(method.deleteSandbox, { sandboxId: this.id }, EmptySchema, signalOf(options))
      .catch(ignoring(NotFoundError));
  }

  /** Copies the sandbox, with its memory and running commands. It gives every child or none. */
  async fork(options: opts.ForkOptions = {}): Promise<Sandbox[]> {
    const { signal, ...rest } = checked(options, {
      ...CAPACITY,
      count: "integer",
      env: "object",
      labels: "object",
      children: "list",
      inheritSecrets: "boolean",
    });
    const { connection } = this;
    const call = Call.to(method.forkSandbox, { sandboxId: this.id, ...rest });
    const login = await connection.credential.login(signal);
    return creating(connection, call, { signal }, async (operation) => {
      const reply = await connection.resultOf(operation, pb.ForkSandboxResponseSchema, signal);
      return reply.results.flatMap(({ result }) => {
        if (result.case === "error") throw errorFromStatus(result.value);
        return result.value ? [Sandbox.#made(connection, result.value, login)] : [];
      });
    });
  }

  /** Takes a snapshot of memory and disk, for `rollback` or `client.create({ snapshot })`. */
  async snapshot(options: opts.SnapshotOptions = {}): Promise<records.Snapshot> {
    const { signal, ...rest } = checked(options, {
      alias: "string",
      labels: "object",
      ttlMs: "amount",
      diskOnly: "boolean",
    });
    const { createSnapshot } = SnapshotService.method;
    const values = { snapshot: { sandboxId: this.id, ...rest } };
    const made = await this.connection.operate(createSnapshot, values, SnapshotSchema, signal);
    return toRecord(SnapshotSchema, made);
  }

  /** Lists what differs on disk from the template or a snapshot. It wakes nothing. */
  async changes(options: opts.ChangesOptions = {}): Promise<records.Changes> {
    const { since, signal, ...rest } = checked(options, {
      since: ["string", "object"],
      diff: "boolean",
      paths: "list",
      exclude: "list",
      limit: "integer",
    });
    const { listChanges } = ChangeService.method;
    const values = { sandboxId: this.id, since: since && snapshotId("since", since), ...rest };
    const reply = await this.connection.send(Call.to(listChanges, values), signal, CHANGES_MS);
    const changes = toPage(listChanges.output, reply).items;
    const diff = changes.map((change) => change.diff).join("");
    return { changes, diff, truncated: reply.truncated, unflushed: reply.unflushed };
  }

  /** Changes the alias, labels or timers, and returns the new `info`. */
  async update(options: opts.UpdateOptions): Promise<records.SandboxInfo> {
    const shape = {
      ...TIMERS,
      alias: ["string", "null"],
      labels: "object",
      etag: "string",
    } as const;
    const { alias, labels, etag, signal, ...timers } = checked(options, shape);
    if (timers.ttlMs === null) {
      // Both set one deadline, which the API removes by the name of its time.
      timers.ttlMs = undefined;
      timers.expireTime ??= null;
    } else if (timers.ttlMs !== undefined) {
      timers.expireTime ??= undefined;
    }
    const paths = [...maskPaths({ alias, labels }), ...maskPaths(timers, "lifecycle.")];
    if (!paths.length) return this.refresh({ signal });
    const sandbox = { alias, labels, lifecycle: pick(timers, TIMERS) };
    const values = { sandboxId: this.id, sandbox, updateMask: { paths }, etag };
    return this.remember(await this.connection.fetch(method.updateSandbox, values, signal));
  }

  /** Returns CPU, memory and disk use, measured from outside the guest. */
  async usage(options?: CallOptions): Promise<records.Usage> {
    return this.connection.fetch(method.getUsage, { sandboxId: this.id }, signalOf(options));
  }

  /**
   * Returns its use between two times, oldest first. By default, all that is kept: a sample for
   * each 5 seconds of its last hour, and for each minute of its last day.
   */
  async usageSamples(
    options: CallOptions & { startTime?: Date; endTime?: Date } = {},
  ): Promise<records.UsageSample[]> {
    const { signal, ...times } = checked(options, { startTime: "date", endTime: "date" });
    const values = { sandboxId: this.id, ...times };
    const reply = await this.connection.call(method.listUsageSamples, values, signal);
    return toPage(method.listUsageSamples.output, reply).items;
  }
}
