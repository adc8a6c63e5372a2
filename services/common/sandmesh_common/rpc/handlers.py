"""Looks up a method's handler among those that a function registers."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, cast

import grpc

from sandmesh_common.rpc.api_levels import without_level
from sandmesh_common.rpc.calls import Register


class HandlerRecorder:
    """Stands in for a server, to learn what a caller's function registers."""

    def __init__(self, register: Register) -> None:
        self._handlers: list[grpc.GenericRpcHandler] = []
        register(cast(grpc.aio.Server, self))

    def add_generic_rpc_handlers(self, handlers: Iterable[grpc.GenericRpcHandler]) -> None:
        self._handlers.extend(handlers)

    def add_registered_method_handlers(self, service: str, handlers: object) -> None:
        """Generated code registers every method both ways."""

    def find(self, details: grpc.HandlerCallDetails) -> Any:
        return next(filter(None, (each.service(details) for each in self._handlers)), None)


class _AnyLevel(grpc.GenericRpcHandler):
    """Finds a handler whether or not the call's path has an API level."""

    def __init__(self, register: Register) -> None:
        self._recorder = HandlerRecorder(register)

    def service(self, details: grpc.HandlerCallDetails) -> Any:
        plain = SimpleNamespace(
            method=without_level(details.method), invocation_metadata=details.invocation_metadata
        )
        return self._recorder.find(cast(grpc.HandlerCallDetails, plain))


def at_any_level(register: Register) -> Register:
    """Offers the same methods, also at each API level that this release has."""
    return lambda server: server.add_generic_rpc_handlers([_AnyLevel(register)])
