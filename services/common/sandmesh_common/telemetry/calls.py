"""Counts, logs and traces each call that a service answers, and passes its request id on."""

import asyncio
import contextlib
import contextvars
import functools
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

import grpc
import structlog
from google.protobuf import descriptor_pool
from prometheus_client import Counter, Histogram

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings.telemetry import TelemetrySettings
from sandmesh_common.telemetry.metrics import SECONDS_BUCKETS

if TYPE_CHECKING:
    from sandmesh_common.telemetry.traces import Span, Tracer

log = structlog.get_logger()

Metadata = Iterable[tuple[str, Any]]

REQUEST_ID_HEADER = "x-request-id"
# A client may choose it, and it goes into headers and logs.
_REQUEST_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,63}")

_CALLS = Counter("sandmesh_calls", "Calls that have ended.", ["method", "reason"])
_SECONDS = Histogram(
    "sandmesh_call_seconds", "How long calls took.", ["method"], buckets=SECONDS_BUCKETS
)

_current: contextvars.ContextVar["Call | None"] = contextvars.ContextVar("call", default=None)
_tracer: "Tracer | None" = None


@contextlib.contextmanager
def tracing(service: str, settings: TelemetrySettings) -> Iterator[None]:
    """Exports traces while it is entered, if a collector is set."""
    global _tracer
    if not settings.otlp_endpoint:
        yield
        return
    from sandmesh_common.telemetry.traces import Tracer

    _tracer = tracer = Tracer(service, settings.otlp_endpoint, settings.trace_ratio)
    try:
        yield
    finally:
        _tracer = None
        tracer.close()


class Call:
    """Counts, logs and traces one call while entered. Tasks that it starts keep its request id.

    A call without a request id, such as a heartbeat, is only counted. With `public`, it gets one.
    """

    def __init__(self, path: str, headers: Mapping[str, Any], *, public: bool = False) -> None:
        self._method = _method_label(path)
        self._headers = headers
        self.request_id = request_id_in(headers) or (str(uuid.uuid4()) if public else "")
        # Extra fields for its log line.
        self.facts: dict[str, object] = {}
        # What a stream's last event said, which holds even if the client hangs up on reading it.
        self.final_reason = ""
        self.metadata: tuple[tuple[str, str], ...] = ()
        self._span: Span | None = None

    def __enter__(self) -> "Call":
        self._start = time.perf_counter()
        if self.request_id:
            self.metadata = ((REQUEST_ID_HEADER, self.request_id),)
            if _tracer is not None:
                self._span = _tracer.start(self._method, self.request_id, self._headers)
                self.metadata += self._span.metadata
            # Never unset: each call has a task, whose error may be logged after this has ended.
            _current.set(self)
            structlog.contextvars.bind_contextvars(request_id=self.request_id)
        # They hold credentials, and tasks may keep this for long.
        self._headers = {}
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        seconds, reason = time.perf_counter() - self._start, self.final_reason or reason_of(error)
        _CALLS.labels(self._method, reason).inc()
        _SECONDS.labels(self._method).observe(seconds)
        if self._span is not None:
            self._span.end(reason)
        if self.request_id:
            took = round(seconds * 1000, 1)
            log.info("call", method=self._method, reason=reason, ms=took, **self.facts)


def request_id_in(headers: Mapping[str, Any]) -> str:
    """Returns the headers' request id, or "" if it is missing or malformed."""
    given = headers.get(REQUEST_ID_HEADER, "")
    return given if isinstance(given, str) and _REQUEST_ID.fullmatch(given) else ""


def observe_call(path: str, metadata: Metadata | None) -> contextlib.AbstractContextManager[object]:
    """Returns a `Call` for a gRPC server's request, unless that is one of gRPC's own.

    The gateway enters its own `Call`s, since not all of them are gRPC.
    """
    if path.startswith("/grpc."):
        return contextlib.nullcontext()
    return Call(path, dict(metadata or ()))


def reason_of(error: BaseException | None) -> str:
    """Names a call's outcome, for metrics and logs."""
    match error:
        case None:
            return "OK"
        case ServiceError():
            return error.reason.name
        case grpc.aio.AioRpcError():
            return ServiceError.from_rpc(error).reason.name
        case asyncio.CancelledError() | grpc.aio.BaseError() | ConnectionError() | GeneratorExit():
            return "CANCELLED"
        case _:
            return Reason.INTERNAL.name


@functools.lru_cache(maxsize=1024)
def _method_label(path: str) -> str:
    """Returns a method's metric label.

    A caller chooses the path, so it is a label only if a proto has it.
    """
    name = path.removeprefix("/")
    try:
        descriptor_pool.Default().FindMethodByName(name.replace("/", "."))
    except (KeyError, TypeError, ValueError):
        return "other"
    return name


def with_request_ids(channel: grpc.aio.Channel) -> grpc.aio.Channel:
    """Wraps a channel so that its calls carry the current request id and trace context.

    gRPC's client interceptors would cost a task for each call.
    """
    return cast(grpc.aio.Channel, _Channel(channel))


class _Channel:
    """Forwards to a channel, and adds the current call's metadata."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._channel = channel

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(self._channel, name)
        if name not in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
            return attribute
        return lambda *args, **options: functools.partial(_send, attribute(*args, **options))

    async def __aenter__(self) -> "_Channel":
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._channel.close()


def _send(method: Any, *args: object, metadata: Metadata | None = None, **options: object) -> Any:
    if (call := _current.get()) is not None:
        metadata = (*(metadata or ()), *call.metadata)
    return method(*args, metadata=metadata, **options)
