/** Makes plain records from protobuf messages. */

import { getOption } from "@bufbuild/protobuf";
import type { DescField, DescMessage, MessageShape } from "@bufbuild/protobuf";
import { timestampDate, type Duration, type Timestamp } from "@bufbuild/protobuf/wkt";
import { field_behavior, FieldBehavior } from "../gen/google/api/field_behavior_pb.js";
import { StatusSchema, type Status } from "../gen/google/rpc/status_pb.js";
import type * as records from "../records/index.js";
import { DURATION, nameOf, TIMESTAMP, wordsOf } from "./fields.js";
import { logAs } from "./showing.js";
import { errorFromStatus } from "./status.js";

/** The record of each message that a call returns. */
export interface Records {
  "sandmesh.v1.AccessToken": records.AccessToken;
  "sandmesh.v1.ApiKey": records.ApiKey;
  "sandmesh.v1.AuditEntry": records.AuditEntry;
  "sandmesh.v1.Build": records.Build;
  "sandmesh.v1.CellError": records.CellError;
  "sandmesh.v1.Change": records.Change;
  "sandmesh.v1.Context": records.Context;
  "sandmesh.v1.EgressLogEntry": records.EgressLogEntry;
  "sandmesh.v1.Event": records.SandboxEvent;
  "sandmesh.v1.FileChange": records.FileChange;
  "sandmesh.v1.FileInfo": records.FileInfo;
  "sandmesh.v1.Identity": records.Identity;
  "sandmesh.v1.OidcProvider": records.OidcProvider;
  "sandmesh.v1.OperationMetadata": Omit<records.Operation, "name" | "done" | "failure">;
  "sandmesh.v1.Outcome": records.Outcome;
  "sandmesh.v1.Policy": records.Policy;
  "sandmesh.v1.Preview": records.Preview;
  "sandmesh.v1.Process": records.ProcessInfo;
  "sandmesh.v1.Project": records.Project;
  "sandmesh.v1.PruneWorkerResponse": records.Pruned;
  "sandmesh.v1.Quota": records.Quota;
  "sandmesh.v1.RetireVmmResponse": records.VmmRetirement;
  "sandmesh.v1.Sandbox": records.SandboxInfo;
  "sandmesh.v1.SandboxReport": records.SandboxReport;
  "sandmesh.v1.Secret": records.Secret;
  "sandmesh.v1.Session": records.SandboxSession;
  "sandmesh.v1.Shell": records.ShellInfo;
  "sandmesh.v1.Snapshot": records.Snapshot;
  "sandmesh.v1.Template": records.Template;
  "sandmesh.v1.TemplateRestriction": records.TemplateRestriction;
  "sandmesh.v1.Usage": records.Usage;
  "sandmesh.v1.UsageSample": records.UsageSample;
  "sandmesh.v1.UsageTotal": records.UsageTotal;
  "sandmesh.v1.User": records.User;
  "sandmesh.v1.Vmm": records.Vmm;
  "sandmesh.v1.Worker": records.Worker;
  "sandmesh.v1.WorkerDisk": records.WorkerDisk;
}

export type RecordOf<M> = M extends { $typeName: infer Name extends keyof Records }
  ? Records[Name]
  : unknown;

/** Fields that are the client's own business, or that it never sets. */
const LEFT_OUT = new Set([
  "Process.output_grace",
  "Process.timeout_spares_descendants",
  "Sandbox.session",
  "Session.kind",
  "Session.port",
  "Session.process_id",
]);

const fullName = (field: DescField) => `${field.parent.name}.${field.name}`;
const returnedFields = new WeakMap<DescMessage, DescField[]>();

function fieldsOf(schema: DescMessage): DescField[] {
  let fields = returnedFields.get(schema);
  if (!fields) {
    fields = schema.fields.filter(
      (field) =>
        !LEFT_OUT.has(fullName(field)) &&
        !getOption(field, field_behavior).includes(FieldBehavior.INPUT_ONLY),
    );
    returnedFields.set(schema, fields);
  }
  return fields;
}

export function toRecord<D extends DescMessage>(
  schema: D,
  message: MessageShape<D>,
): RecordOf<MessageShape<D>> {
  const source = message as Record<string, unknown>;
  const record: Record<string, unknown> = {};
  for (const field of fieldsOf(schema)) {
    let value = source[field.localName];
    if (field.oneof) {
      const chosen = source[field.oneof.localName] as { case?: string; value?: unknown };
      value = chosen.case === field.localName ? chosen.value : undefined;
    }
    if (value === undefined || (field.enum && value === 0)) continue;
    if (field.fieldKind === "list") {
      value = (value as unknown[]).map((item) => fromValue(field, item));
    } else if (field.fieldKind !== "map") {
      value = fromValue(field, value);
    }
    record[nameOf(field)] = value;
  }
  if (schema.typeName === "sandmesh.v1.Sandbox") logAs(record, maskEnv);
  return record as RecordOf<MessageShape<D>>;
}

/** Variables may hold keys, and whoever logs a sandbox has not asked for those. */
function maskEnv(info: { env?: object }): object {
  const masked = Object.keys(info.env ?? {}).map((name) => [name, "***"] as const);
  return { ...info, env: Object.fromEntries(masked) };
}

export function toFailure(status: Status): records.Failure {
  return { reason: errorFromStatus(status).reason, message: status.message };
}

function fromValue(field: DescField, value: unknown): unknown {
  if (field.enum) {
    // A newer server may have values that this client has not heard of.
    return wordsOf(field.enum).find(([number]) => number === value)?.[1] ?? "unknown";
  }
  if (fullName(field) === "FileInfo.mode") return parseInt(value as string, 8) || 0;
  switch (field.message?.typeName) {
    case undefined:
      return typeof value === "bigint" ? Number(value) : value;
    case DURATION:
      return Number((value as Duration).seconds) * 1000 + (value as Duration).nanos / 1e6;
    case TIMESTAMP:
      return timestampDate(value as Timestamp);
    case StatusSchema.typeName:
      return toFailure(value as Status);
    default:
      return toRecord(field.message as DescMessage, value as MessageShape<DescMessage>);
  }
}
