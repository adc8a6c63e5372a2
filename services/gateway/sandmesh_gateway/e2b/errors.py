"""Errors in the forms that E2B clients tell apart."""

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.http.replies import Reply, json_reply

_REASONS = {
    Reason.WRONG_FILE_TYPE: Reason.INVALID_FIELD,
    Reason.DIRECTORY_NOT_EMPTY: Reason.INVALID_FIELD,
    # Its own code would read as a rate limit.
    Reason.DISK_FULL: Reason.INTERNAL,
}

# What E2B's clients call each feature, its name in an error, and what to do instead.
FEATURES = {
    "volumes": ("E2B's volumes", "start from a snapshot or a template that has the files"),
    "secrets": ("E2B's secrets", "give the value in a network rule, or use `sandmesh secret`"),
    "desktop": ("E2B's desktop", "build your own template named `desktop`"),
    "mcp-gateway": ("E2B's MCP gateway", "build your own template named `mcp-gateway`"),
}


def unsupported(what: str, advice: str = "") -> ServiceError:
    message = f"Sandmesh does not support {what}"
    return ServiceError(Reason.UNSUPPORTED, f"{message}; {advice}" if advice else message)


def unsupported_feature(name: str) -> ServiceError:
    return unsupported(*FEATURES[name])


def invalid(message: str) -> ServiceError:
    return ServiceError(Reason.INVALID_FIELD, message)


def api_reply(error: ServiceError) -> Reply:
    """An error as the management routes send it."""
    native = Reply.of(error)
    body = {"code": native.status, "message": error.message, "error_code": error.reason.name}
    return json_reply(native.status, body, *native.headers)


def sandbox_reply(error: ServiceError) -> Reply:
    """An error as a sandbox's plain HTTP routes send it."""
    if is_not_running(error):
        return json_reply(502, {"code": 502, "message": _not_running(error)})
    if error.reason is Reason.DISK_FULL:
        return json_reply(507, {"code": 507, "message": error.message})
    native = Reply.of(error := _as_on_e2b(error))
    return json_reply(
        native.status, {"code": native.status, "message": error.message}, *native.headers
    )


def connect_error(error: ServiceError) -> dict[str, str]:
    if is_not_running(error):
        return {"code": "unavailable", "message": _not_running(error)}
    error = _as_on_e2b(error)
    return {"code": error.code.name.lower(), "message": error.message}


def connect_reply(error: ServiceError) -> Reply:
    return json_reply(
        502 if is_not_running(error) else Reply.of(_as_on_e2b(error)).status, connect_error(error)
    )


def _as_on_e2b(error: ServiceError) -> ServiceError:
    """Gives an error of a command or a file the code and the words that clients match."""
    if error.field in ("user", "process.user"):
        return ServiceError(Reason.UNAUTHENTICATED, f"invalid username: {error.message}")
    if error.field == "process.cwd":
        return invalid(error.message.replace("working directory", "cwd", 1))
    if error.reason in _REASONS:
        return ServiceError(_REASONS[error.reason], error.message)
    return error


def is_not_running(error: ServiceError) -> bool:
    """Whether the error says that the sandbox itself is missing or not running.

    Clients take any other `not_found` to be about a file, a process or a watch.
    """
    about_the_sandbox = error.field in ("", "sandbox_id")
    return about_the_sandbox and error.reason in (Reason.NOT_FOUND, Reason.WRONG_STATE)


def _not_running(error: ServiceError) -> str:
    # Clients look for the words "was not found".
    return f"a running sandbox was not found: {error.message}"
