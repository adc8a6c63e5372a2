/** Turns the API's one error shape, and failures that never reached the API, into errors. */

import { create, fromBinary } from "@bufbuild/protobuf";
import type { DescMessage } from "@bufbuild/protobuf";
import { anyUnpack, durationMs } from "@bufbuild/protobuf/wkt";
import * as errors from "../errors.js";
import {
  BadRequestSchema,
  ErrorInfoSchema,
  RetryInfoSchema,
} from "../gen/google/rpc/error_details_pb.js";
import { StatusSchema, type Status } from "../gen/google/rpc/status_pb.js";

export const UNREACHABLE = "UNREACHABLE";
/** A build outlasts the time for retries, so the call that needs it waits by itself. */
export const TEMPLATE_BUILDING = "TEMPLATE_BUILDING";
export const DETAILS_TRAILER = "grpc-status-details-bin";

/** By gRPC's status code. */
const CLASSES: Record<number, typeof errors.SandmeshError> = {
  3: errors.InvalidArgumentError,
  4: errors.DeadlineExceededError,
  5: errors.NotFoundError,
  6: errors.ConflictError,
  7: errors.PermissionDeniedError,
  8: errors.CapacityError,
  9: errors.StateError,
  10: errors.ConflictError,
  11: errors.InvalidArgumentError,
  14: errors.UnavailableError,
  16: errors.AuthenticationError,
};
const RESOURCE_EXHAUSTED = 8;
const UNIMPLEMENTED = 12;
/** Without our details, these come from a connection or a proxy that broke during the call. */
const BROKEN = new Set([1, 2, 4, 13, 14]);

export function errorFromStatus(status: Status): errors.SandmeshError {
  const detail = <D extends DescMessage>(schema: D) =>
    status.details.map((packed) => anyUnpack(packed, schema)).find(Boolean);
  const info = detail(ErrorInfoSchema);
  const field = detail(BadRequestSchema)?.fieldViolations[0]?.field;
  const delay = detail(RetryInfoSchema)?.retryDelay;
  const kind =
    info?.reason === "PROCESS_NOT_STARTED"
      ? errors.ProcessStartError
      : (CLASSES[status.code] ?? errors.SandmeshError);
  const isUnnamed =
    CLASSES[status.code] === errors.InvalidArgumentError &&
    field &&
    !status.message.includes(field.slice(field.lastIndexOf(".") + 1));
  const error = new kind(isUnnamed ? `${field}: ${status.message}` : status.message, {
    reason: info?.reason,
    field,
    retryAfter: delay && durationMs(delay) / 1000,
    metadata: info?.metadata,
  });
  if (error.reason === "FILE_ACCESS_DENIED" && /permission denied/i.test(error.message)) {
    addNote(error, 'to act as root, pass user: "root"');
  }
  return error;
}

/** Returns the error for a failed call. `details` is its trailer, which only the API sends. */
export function errorFromCall(
  url: string,
  code: number,
  message: string,
  details: Uint8Array | undefined,
): errors.SandmeshError {
  if (details) {
    try {
      return errorFromStatus(fromBinary(StatusSchema, details));
    } catch {
      // Something on the way damaged it, so only the code is left to go by.
    }
  }
  if (/HTTP (status code )?404/.test(message)) {
    // A proxy answers so for a moment when its last gateway goes, or its routes are reloaded.
    const problem = `${url} has no route to Sandmesh (HTTP 404); check the URL`;
    return new errors.UnavailableError(problem, { reason: UNREACHABLE });
  }
  if (BROKEN.has(code) || /RST_STREAM|Bandwidth exhausted/.test(message)) {
    return noAnswer(url, message);
  }
  if (code === RESOURCE_EXHAUSTED) {
    return new errors.InvalidArgumentError(message, { reason: "LIMIT_EXCEEDED" });
  }
  if (code === UNIMPLEMENTED) {
    const problem = `${url} does not offer this call; check the URL and the server's version`;
    return new errors.SandmeshError(problem, { reason: "UNSUPPORTED" });
  }
  return errorFromStatus(create(StatusSchema, { code, message }));
}

export function noAnswer(url: string, cause: string): errors.UnavailableError {
  return new errors.UnavailableError(`no answer from Sandmesh at ${url}: ${cause}`);
}

export function unreachable(url: string, cause: string, fix: string): errors.UnavailableError {
  const message = `cannot reach Sandmesh at ${url} (${cause}); ${fix}`;
  return new errors.UnavailableError(message, { reason: UNREACHABLE });
}

export function hasReason(error: unknown, ...reasons: string[]): error is errors.SandmeshError {
  return error instanceof errors.SandmeshError && reasons.includes(error.reason);
}

/** Adds to the `notes` of an error, which may also be an abort's reason. */
export function addNote(error: unknown, note: string): void {
  if (typeof error === "object" && error !== null) {
    const { notes = [] } = error as { notes?: string[] };
    Reflect.set(error, "notes", [...notes, note]);
  }
}

/** Returns a rejection handler that ignores errors of these classes. */
export function ignoring(...kinds: (typeof errors.SandmeshError)[]): (error: unknown) => undefined {
  return (error) => {
    if (!kinds.some((kind) => error instanceof kind)) throw error;
  };
}
