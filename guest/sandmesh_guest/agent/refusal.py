"""The error with which the agent refuses a request."""

from sandmesh_guest.v1 import agent_pb2 as wire


class Refusal(Exception):
    """A request cannot be served. `failure` is sent to the worker."""

    def __init__(self, kind: "wire.Failure.Kind.ValueType", message: str) -> None:
        super().__init__(message)
        self.failure = wire.Failure(kind=kind, message=message[:1000])
