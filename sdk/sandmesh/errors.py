"""The client's exceptions. Catch them by class, and tell cases apart by `reason`."""


class SandmeshError(Exception):
    """Any failure of a call. A command that exits with a non-zero status is not one."""

    default_reason = "INTERNAL"

    def __init__(
        self,
        message: str,
        *,
        reason: str = "",
        field: str | None = None,
        retry_after: float | None = None,
        metadata: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.reason = reason or self.default_reason
        """A stable word, such as `NO_CAPACITY`."""
        self.field = field
        """The request's field at fault, if one is."""
        self.retry_after = retry_after
        """Seconds after which the same call may succeed, if it may."""
        self.metadata = metadata or {}
        """More facts, such as the `build_id` of a template that a create had to build."""


class ConfigurationError(SandmeshError):
    """The client has no usable address or credential."""

    default_reason = "NOT_CONFIGURED"


class InvalidArgumentError(SandmeshError):
    """The request is invalid. `field` says which part, if that is known."""

    default_reason = "INVALID_FIELD"

    def __str__(self) -> str:
        if self.field and self.field.rpartition(".")[2] not in self.message:
            return f"{self.field}: {self.message}"
        return self.message


class ProcessStartError(InvalidArgumentError):
    """A command's program, directory or user is missing or unusable."""

    default_reason = "PROCESS_NOT_STARTED"


class AuthenticationError(SandmeshError):
    """The key, password or token is wrong, expired or revoked."""

    default_reason = "UNAUTHENTICATED"


class PermissionDeniedError(SandmeshError):
    """The credential is valid, but may not do this."""

    default_reason = "PERMISSION_DENIED"


class NotFoundError(SandmeshError):
    """The project has no such resource."""

    default_reason = "NOT_FOUND"


class ConflictError(SandmeshError):
    """The name is taken, or another change came first."""

    default_reason = "OPERATION_ABORTED"


class StateError(SandmeshError):
    """The resource's state does not allow this. The message says what would help."""

    default_reason = "WRONG_STATE"


class CapacityError(SandmeshError):
    """No worker has capacity, or a quota or a rate limit was reached."""

    default_reason = "NO_CAPACITY"


class UnavailableError(SandmeshError):
    """The service could not be reached for as long as the client retries."""

    default_reason = "UNAVAILABLE"


class DeadlineExceededError(SandmeshError, TimeoutError):
    """An operation's deadline or a wait's timeout passed."""

    default_reason = "DEADLINE_EXCEEDED"
