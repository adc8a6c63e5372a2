/** The client's calls on snapshots, policies, secrets and operations. */

import { metadataOf, signalOf, type Connection } from "../calls/connection.js";
import { Lister, pageOf } from "../calls/paging.js";
import { OperationMetadataSchema, OperationService } from "../gen/sandmesh/v1/operations_pb.js";
import { PolicySchema, PolicyService } from "../gen/sandmesh/v1/policies_pb.js";
import { SecretSchema, SecretService } from "../gen/sandmesh/v1/secrets_pb.js";
import { SnapshotService } from "../gen/sandmesh/v1/snapshots_pb.js";
import { checked } from "../messages/checks.js";
import { maskPaths } from "../messages/fields.js";
import { labelFilter, networkPolicy, POLICY } from "../messages/parts.js";
import { toFailure, toRecord } from "../messages/to-record.js";
import type { CallOptions, EtagOptions, LabelFilter, PolicyOptions } from "../options.js";
import type { Operation, Policy, Secret, SecretFormat, Snapshot } from "../records/index.js";
import { Collection } from "./collection.js";

const snapshots = SnapshotService.method;
const policies = PolicyService.method;
const secrets = SecretService.method;

export interface SnapshotFilter extends CallOptions {
  labels?: LabelFilter;
  /** Only those that were taken of this sandbox. */
  sandboxId?: string;
}

/** `client.snapshots`: reads and deletes snapshots, by id or alias. `box.snapshot` takes them. */
export class Snapshots extends Collection<Snapshot, SnapshotFilter> {
  /** @internal */
  constructor(connection: Connection) {
    const lister = Lister.of(
      connection,
      snapshots.listSnapshots,
      { labels: "object", sandboxId: "string" },
      ({ labels, sandboxId }: SnapshotFilter) => ({ label: labelFilter(labels), sandboxId }),
    );
    super(connection, lister);
  }

  async get(snapshotId: string, options?: CallOptions): Promise<Snapshot> {
    return this.connection.fetch(snapshots.getSnapshot, { snapshotId }, signalOf(options));
  }

  /** Deletes a snapshot. Sandboxes that started from it are unaffected. */
  async delete(snapshotId: string, options?: CallOptions): Promise<void> {
    await this.connection.call(snapshots.deleteSnapshot, { snapshotId }, signalOf(options));
  }
}

export interface NamedPolicyOptions extends CallOptions, PolicyOptions {
  description?: string;
}
const NAMED_POLICY = { ...POLICY, description: "string" } as const;

/** `client.policies`: named network policies. `default` applies to a sandbox that has none. */
export class Policies extends Collection<Policy> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, policies.listPolicies, {}));
  }

  async create(name: string, options: NamedPolicyOptions = {}): Promise<Policy> {
    const { description, signal } = checked(options, NAMED_POLICY);
    const policy = { name, description, networkPolicy: networkPolicy(options) ?? {} };
    return this.connection.fetch(policies.createPolicy, { policy }, signal);
  }

  async get(name: string, options?: CallOptions): Promise<Policy> {
    return this.connection.fetch(policies.getPolicy, { name }, signalOf(options));
  }

  /**
   * Changes a policy, and resolves once every sandbox that follows it has the change.
   *
   * Giving any rules replaces them all.
   */
  async update(name: string, options: NamedPolicyOptions & EtagOptions): Promise<Policy> {
    const { description, etag, signal } = checked(options, { ...NAMED_POLICY, etag: "string" });
    const policy = { description, networkPolicy: networkPolicy(options) };
    const paths = maskPaths(policy);
    if (!paths.length) return this.get(name, { signal });
    const values = { name, policy, updateMask: { paths }, etag };
    const done = await this.connection.operate(policies.updatePolicy, values, PolicySchema, signal);
    return toRecord(PolicySchema, done);
  }

  /** Deletes a policy that no sandbox follows. */
  async delete(name: string, options?: CallOptions): Promise<void> {
    await this.connection.call(policies.deletePolicy, { name }, signalOf(options));
  }
}

export interface SecretOptions extends CallOptions {
  /** Where the value may be sent, over TLS: `name`, `*.name` or `name:port`. */
  hosts: readonly string[];
  /** `Authorization` by default. */
  header?: string;
  /** `"bearer"` by default. */
  format?: SecretFormat;
  /** For `"basic"`. */
  username?: string;
}

/** `client.secrets`: credentials that the proxy adds to requests. No call returns a value. */
export class Secrets extends Collection<Secret> {
  /** @internal */
  constructor(connection: Connection) {
    super(connection, Lister.of(connection, secrets.listSecrets, {}));
  }

  /** Creates a secret, which can then be attached to sandboxes. */
  async create(name: string, value: string, options: SecretOptions): Promise<Secret> {
    const { signal, ...rest } = checked(options, {
      hosts: "list",
      header: "string",
      format: "string",
      username: "string",
    });
    const secret = { name, value, ...rest };
    return this.connection.fetch(secrets.createSecret, { secret }, signal);
  }

  async get(name: string, options?: CallOptions): Promise<Secret> {
    return this.connection.fetch(secrets.getSecret, { name }, signalOf(options));
  }

  /** Replaces a secret's value, and its `hosts` if given. Resolves once no sandbox has the old. */
  async rotate(
    name: string,
    value: string,
    options: CallOptions & { hosts?: readonly string[] } = {},
  ): Promise<Secret> {
    const { hosts, signal } = checked(options, { hosts: "list" });
    const values = { name, value, hosts };
    const done = await this.connection.operate(secrets.rotateSecret, values, SecretSchema, signal);
    return toRecord(SecretSchema, done);
  }

  /** Deletes a secret that is attached to no sandbox. */
  async delete(name: string, options?: CallOptions): Promise<void> {
    await this.connection.call(secrets.deleteSecret, { name }, signalOf(options));
  }
}

export interface OperationFilter extends CallOptions {
  sandboxId?: string;
  /** Only those that have not ended. */
  openOnly?: boolean;
}

/** `client.operations`: the last 24 hours' changes that take time, such as creates. */
export class Operations extends Collection<Operation, OperationFilter> {
  /** @internal */
  constructor(connection: Connection) {
    const { listOperations } = OperationService.method;
    const shape = { sandboxId: "string", openOnly: "boolean" } as const;
    const lister = new Lister<Operation, OperationFilter>(shape, async ({ signal, ...values }) => {
      const reply = await connection.call(listOperations, values, signal);
      const items = reply.operations.map((operation) => ({
        name: operation.name,
        done: operation.done,
        ...(operation.result.case === "error" && { failure: toFailure(operation.result.value) }),
        ...toRecord(OperationMetadataSchema, metadataOf(operation)),
      }));
      return pageOf(items, reply.nextPageToken);
    });
    super(connection, lister);
  }
}
