"""Errors in the forms that E2B clients tell apart."""

from grpc import StatusCode

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.http.replies import Reply, json_reply

_CALLER_ERRORS = (Reason.WRONG_FILE_TYPE, Reason.DIRECTORY_NOT_EMPTY)


def unsupported(what: str, advice: str = "") -> ServiceError:
    message = f"Sandmesh does not support {what}"
    return ServiceError(Reason.UNSUPPORTED, f"{message}; {advice}" if advice else message)


def invalid(message: str) -> ServiceError:
    return ServiceError(Reason.INVALID_FIELD, message)


def api_reply(error: ServiceError) -> Reply:
    """An error as the management routes send it."""
    native = Reply.of(error)
    body = {"code": native.status, "message": error.message, "error_code": error.reason.name}
    return json_reply(native.status, body, *native.headers)


def sandbox_reply(error: ServiceError) -> Reply:
    """An error as a sandbox's plain HTTP routes send it."""
    if _is_not_running(error):
        return json_reply(502, {"code": 502, "message": _not_running(error)})
    if error.reason is Reason.DISK_FULL:
        return json_reply(507, {"code": 507, "message": error.message})
    return api_reply(error)


def connect_error(error: ServiceError) -> dict[str, str]:
    if _is_not_running(error):
        return {"code": "unavailable", "message": _not_running(error)}
    code = StatusCode.INVALID_ARGUMENT if error.reason in _CALLER_ERRORS else error.code
    return {"code": code.name.lower(), "message": error.message}


def connect_reply(error: ServiceError) -> Reply:
    return json_reply(
        502 if _is_not_running(error) else Reply.of(error).status, connect_error(error)
    )


def _is_not_running(error: ServiceError) -> bool:
    """Whether the error says that the sandbox itself is missing or not running.

    Clients take any other `not_found` to be about a file, a process or a watch.
    """
    about_the_sandbox = error.field in ("", "sandbox_id")
    return about_the_sandbox and error.reason in (Reason.NOT_FOUND, Reason.WRONG_STATE)


def _not_running(error: ServiceError) -> str:
    # Clients look for the words "was not found".
    return f"a running sandbox was not found: {error.message}"
