/** The client's errors. Catch them by class, and tell cases apart by `reason`. */

export interface ErrorDetails {
  reason?: string;
  field?: string;
  retryAfter?: number;
  metadata?: Record<string, string>;
}

/** Any failure of a call. A command that exits with a non-zero status is not one. */
export class SandmeshError extends Error {
  protected static readonly defaultReason: string = "INTERNAL";
  override name = "SandmeshError";
  /** A stable word, such as `NO_CAPACITY`. */
  readonly reason: string;
  /** What is at fault, if that is known: an option's name, or the API's path to a field. */
  readonly field: string | undefined;
  /** Seconds after which the same call may succeed, if it may. As HTTP's `Retry-After`. */
  readonly retryAfter: number | undefined;
  /** More facts, such as the `build_id` of a template that a create had to build. */
  readonly metadata: Record<string, string>;
  /** What the client adds to the message, such as what to try, or what it could not clean up. */
  declare readonly notes?: string[];

  constructor(message: string, details: ErrorDetails = {}) {
    super(message);
    this.reason = details.reason || new.target.defaultReason;
    this.field = details.field;
    this.retryAfter = details.retryAfter;
    this.metadata = details.metadata ?? {};
  }
}

/** The client has no usable address or credential, or cannot do this where it runs. */
export class ConfigurationError extends SandmeshError {
  protected static override readonly defaultReason: string = "NOT_CONFIGURED";
  override name = "ConfigurationError";
}

/** The request is invalid. `field` says which part, if that is known. */
export class InvalidArgumentError extends SandmeshError {
  protected static override readonly defaultReason: string = "INVALID_FIELD";
  override name = "InvalidArgumentError";
}

/** A command's program, directory or user is missing or unusable. */
export class ProcessStartError extends InvalidArgumentError {
  protected static override readonly defaultReason: string = "PROCESS_NOT_STARTED";
  override name = "ProcessStartError";
}

/** The key, password or token is wrong, expired or revoked. */
export class AuthenticationError extends SandmeshError {
  protected static override readonly defaultReason: string = "UNAUTHENTICATED";
  override name = "AuthenticationError";
}

/** The credential is valid, but may not do this. */
export class PermissionDeniedError extends SandmeshError {
  protected static override readonly defaultReason: string = "PERMISSION_DENIED";
  override name = "PermissionDeniedError";
}

/** The project has no such resource. */
export class NotFoundError extends SandmeshError {
  protected static override readonly defaultReason: string = "NOT_FOUND";
  override name = "NotFoundError";
}

/** The name is taken, or another change came first. */
export class ConflictError extends SandmeshError {
  protected static override readonly defaultReason: string = "OPERATION_ABORTED";
  override name = "ConflictError";
}

/** The resource's state does not allow this. The message says what would help. */
export class StateError extends SandmeshError {
  protected static override readonly defaultReason: string = "WRONG_STATE";
  override name = "StateError";
}

/** No worker has capacity, or a quota or a rate limit was reached. */
export class CapacityError extends SandmeshError {
  protected static override readonly defaultReason: string = "NO_CAPACITY";
  override name = "CapacityError";
}

/** The service could not be reached for as long as the client retries. */
export class UnavailableError extends SandmeshError {
  protected static override readonly defaultReason: string = "UNAVAILABLE";
  override name = "UnavailableError";
}

/** An operation's deadline or a wait's timeout passed. */
export class DeadlineExceededError extends SandmeshError {
  protected static override readonly defaultReason: string = "DEADLINE_EXCEEDED";
  override name = "DeadlineExceededError";
}
