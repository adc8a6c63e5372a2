/** Makes sandboxes, and deletes those of a failed or aborted create or fork so that none leaks. */

import { EmptySchema } from "@bufbuild/protobuf/wkt";
import { within, type Signal } from "../calls/aborting.js";
import { Call } from "../calls/call.js";
import { metadataOf, type Connection } from "../calls/connection.js";
import { NotFoundError, SandmeshError, UnavailableError } from "../errors.js";
import type { Operation, OperationSchema } from "../gen/google/longrunning/operations_pb.js";
import { SandboxSchema, SandboxService } from "../gen/sandmesh/v1/sandboxes_pb.js";
import { CLEAN_UP_MS, OPERATION_WAIT_MS } from "../limits.js";
import { checked, checkText, type Shape } from "../messages/checks.js";
import * as parts from "../messages/parts.js";
import { addNote, hasReason, ignoring } from "../messages/status.js";
import { toMessage } from "../messages/to-message.js";
import type { FirstUseOptions } from "../options.js";
import type { RateLimits, Snapshot } from "../records/index.js";
import { sendWhenBuilt } from "../resources/build-logs.js";
import type { CreateOptions, TimerOptions } from "./options.js";

type Creation = Call<typeof OperationSchema>;

export const TIMERS: Shape<TimerOptions> = {
  idleTimeoutMs: "amount",
  idleAction: "string",
  wakeOnUse: "boolean",
  ttlMs: ["amount", "null"],
  expireTime: ["date", "null"],
  runTimeoutMs: ["amount", "null"],
  deleteOnRunTimeout: "boolean",
  diskOnlyOnRunTimeout: "boolean",
  wakeOnUseRunTimeoutMs: ["amount", "null"],
};
const RATES: Shape<RateLimits> = {
  diskMibPerSecond: "integer",
  diskOperationsPerSecond: "integer",
  networkMibPerSecond: "integer",
};
const AS_GIVEN = {
  template: "string",
  image: "string",
  cold: "boolean",
  alias: "string",
  offline: "boolean",
  env: "object",
  labels: "object",
  annotations: "object",
} as const;
const CREATE: Shape<CreateOptions> = {
  ...AS_GIVEN,
  ...parts.FIRST_USE,
  ...parts.POLICY,
  ...parts.SIZE,
  ...RATES,
  ...TIMERS,
  snapshot: ["string", "object"],
  secrets: "list",
  requireKvm: "boolean",
  capacityTimeoutMs: "amount",
  worker: "string",
};

export function snapshotId(field: string, snapshot: string | Snapshot): string {
  return checkText(field, typeof snapshot === "object" ? snapshot?.id : snapshot);
}

export function createCall(options: CreateOptions): Creation {
  const { snapshot, capacityTimeoutMs, worker } = checked(options, CREATE);
  const sandbox = toMessage(SandboxSchema, {
    ...parts.pick(options, AS_GIVEN),
    snapshot: snapshot && snapshotId("snapshot", snapshot),
    pull: parts.imagePull(options),
    resources: parts.pick(options, parts.SIZE),
    rateLimits: parts.pick(options, RATES),
    lifecycle: parts.pick(options, TIMERS),
    networkPolicy: parts.networkPolicy(options),
    secrets: parts.attachments(options.secrets),
    isolation: options.requireKvm ? "kvm" : undefined,
  });
  const values = { sandbox, capacityTimeoutMs, workerId: worker };
  return Call.to(SandboxService.method.createSandbox, values);
}

/** Starts a create or a fork, and deletes its sandboxes unless `finish` succeeds. */
export async function creating<T>(
  connection: Connection,
  call: Creation,
  { onLog, signal }: FirstUseOptions & { signal?: Signal },
  finish: (operation: Operation) => Promise<T>,
): Promise<T> {
  let operation: Operation | undefined;
  try {
    // With `onLog` the first call does not wait, so that a build's log shows from its start.
    call.waitFor(onLog ? 0 : OPERATION_WAIT_MS);
    operation = await sendWhenBuilt(connection, call, onLog, signal);
    return await finish(operation);
  } catch (error) {
    const wasLost = error instanceof UnavailableError && connection.management.wasReached;
    const wasStopped = signal?.aborted || hasReason(error, "CLIENT_CLOSED");
    if (operation || (call.sent && (wasLost || wasStopped))) {
      const ms = Math.min(CLEAN_UP_MS, Math.max(connection.retryTimeoutMs, 1000));
      await within(ms, (soon) => deleteCreated(connection, call, operation, soon)).catch(
        (failure: unknown) => {
          // An error about its template's build means that no sandbox was made.
          if (failure instanceof SandmeshError && failure.metadata.build_id) return;
          addNote(error, `a sandbox may be left behind: ${String(failure)}`);
        },
      );
    }
    throw error;
  }
}

async function deleteCreated(
  connection: Connection,
  call: Creation,
  operation: Operation | undefined,
  signal: AbortSignal,
): Promise<void> {
  // The request id is the same, so this only asks what the first attempt made.
  const made = metadataOf(operation ?? (await connection.send(call.waitFor(0), signal)));
  const isFork = call.method.name === SandboxService.method.forkSandbox.name;
  const deletions = [];
  for (const sandboxId of isFork ? made.childIds : [made.sandboxId]) {
    const deleting = connection.call(SandboxService.method.deleteSandbox, { sandboxId }, signal);
    deletions.push(await deleting.catch(ignoring(NotFoundError)));
  }
  // An accepted delete always proceeds. Waiting for it frees the aliases for the caller's retry.
  for (const deletion of deletions.filter((each) => each !== undefined)) {
    await connection.resultOf(deletion, EmptySchema, signal).catch(ignoring(SandmeshError));
  }
}
