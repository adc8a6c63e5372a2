"""Errors and text that come from a guest, which may be hostile."""

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits

_FAILURES = {
    wire.Failure.KIND_BAD_PROGRAM: (Reason.PROCESS_NOT_STARTED, "process.argv"),
    wire.Failure.KIND_BAD_DIRECTORY: (Reason.PROCESS_NOT_STARTED, "process.cwd"),
    wire.Failure.KIND_BAD_USER: (Reason.PROCESS_NOT_STARTED, "process.user"),
    wire.Failure.KIND_BUSY: (Reason.QUOTA_EXCEEDED, ""),
    wire.Failure.KIND_UNSUPPORTED: (Reason.UNSUPPORTED, ""),
    wire.Failure.KIND_REFUSED: (Reason.CONNECTION_REFUSED, "port"),
    wire.Failure.KIND_NO_SUCH_REPL: (Reason.NOT_FOUND, "name"),
    wire.Failure.KIND_REPL_DIFFERS: (Reason.ALREADY_EXISTS, "name"),
    wire.Failure.KIND_BROKEN: (Reason.UNAVAILABLE, ""),
}


class GuestFault(Exception):
    """The agent broke the protocol, or is gone. The VM is of no more use."""


def printable(text: str) -> str:
    """A guest's text, bounded and unable to steer a terminal or forge a log line."""
    text = text[: limits.MAX_GUEST_TEXT]
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in text)


def refusal(failure: wire.Failure) -> ServiceError:
    """Converts an agent's failure to a `ServiceError`."""
    reason, at_fault = _FAILURES.get(failure.kind, (Reason.GUEST_FAILED, ""))
    advice = "; restart the sandbox for a new one" * (reason is Reason.UNSUPPORTED)
    return ServiceError(reason, printable(failure.message) + advice, field=at_fault)
