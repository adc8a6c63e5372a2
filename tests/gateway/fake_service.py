"""Stands behind the gateway, to show what reaches a service and to fail on demand."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

from sandmesh.v1.processes_pb2 import OutputChunk, OutputEvent
from sandmesh_common import rpc
from sandmesh_common.errors import STATUS_DETAILS_KEY, ServiceError
from sandmesh_common.internal.v1 import controller_pb2
from sandmesh_common.rpc import Service


@dataclass
class Call:
    name: str
    request: bytes
    metadata: dict
    # Set when the call is over, for whatever reason.
    ended: threading.Event


class FakeService(grpc.GenericRpcHandler):
    """Answers any method with one empty message, unless `scripts` has a generator for it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.calls: list[Call] = []
        self.scripts = {}
        # As a service before 0.7.0, which finds no method whose path has an API level.
        self.is_old = False
        self._threads = ThreadPoolExecutor(64)
        self._server = grpc.server(self._threads, handlers=[self])
        self._server.add_insecure_port(address)
        self._server.start()

    def close(self) -> None:
        self._server.stop(None).wait()
        self._threads.shutdown()

    def received(self, name: str) -> list[Call]:
        return [call for call in self.calls if call.name == name]

    def answer(self, name: str, *steps) -> None:
        """Each call sends these messages, or raises these errors, in order."""
        self.scripts[name] = lambda call: steps

    def service(self, details):
        if self.is_old and not details.method.startswith("/sandmesh."):
            return None
        return grpc.unary_stream_rpc_method_handler(
            lambda request, context: self._run(details.method.rpartition("/")[2], request, context)
        )

    def _run(self, name, request, context):
        call = Call(name, request, dict(context.invocation_metadata()), threading.Event())
        if not context.add_callback(call.ended.set):
            call.ended.set()
        self.calls.append(call)
        for step in self.scripts.get(name, lambda call: [b""])(call):
            if isinstance(step, ServiceError):
                status = step.to_status().SerializeToString()
                context.set_trailing_metadata([(STATUS_DETAILS_KEY, status)])
                context.abort(step.code, step.message)
            yield step if isinstance(step, bytes) else step.SerializeToString()


def route_to(worker: FakeService):
    return controller_pb2.RouteSandboxResponse(data_address=worker.address)


def chunk(data: bytes, offset: int = 0) -> OutputEvent:
    return OutputEvent(chunk=OutputChunk(stream="STREAM_STDOUT", offset=offset, data=data))


def stay_open(call: Call):
    yield chunk(b"first")
    call.ended.wait()


@contextlib.contextmanager
def fake_controller_and_worker(settings):
    with contextlib.ExitStack() as undo:
        controller, worker = (
            undo.enter_context(
                contextlib.closing(
                    FakeService(rpc.address(settings, callee=callee, caller=Service.GATEWAY))
                )
            )
            for callee in (Service.CONTROLLER, Service.WORKER)
        )
        controller.answer("RouteSandbox", route_to(worker))
        yield controller, worker
