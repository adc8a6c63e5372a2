"""What every call between services has: its metadata, its size limit and its error shape."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, NoReturn

import grpc
import structlog
from google.protobuf.message import Message

from sandmesh_common.errors import STATUS_DETAILS_KEY, Reason, ServiceError
from sandmesh_common.rpc.api_levels import without_level
from sandmesh_common.telemetry import calls

log = structlog.get_logger()

Context = grpc.aio.ServicerContext[Any, Any]
Register = Callable[[grpc.aio.Server], object]

# Set by the gateway after it has authenticated the caller; a client's own copy is dropped.
PRINCIPAL_KEY = "sandmesh-principal-bin"
ATTACHMENT_KEY = "sandmesh-attachment-bin"
# A response header. With it, a method that takes a stream and answers once asks for the rest.
ACCEPTED_KEY = "sandmesh-accepted"

# A worker's report of all its sandboxes is the largest message.
MAX_INTERNAL_MESSAGE_BYTES = 16 << 20
MESSAGE_OPTIONS = [("grpc.max_receive_message_length", MAX_INTERNAL_MESSAGE_BYTES)]
# Both ends ping, so a peer that has vanished without a reset is left within seven seconds.
KEEPALIVE_OPTIONS = [
    ("grpc.keepalive_time_ms", 3000),
    ("grpc.keepalive_timeout_ms", 4000),
    ("grpc.http2.ping_timeout_ms", 4000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
]


def read_metadata(context: Context, key: str, into: Message) -> None:
    """Parses what the gateway said about the caller. Without it, the call is refused."""
    for name, value in context.invocation_metadata() or ():
        if name == key and isinstance(value, bytes):
            into.ParseFromString(value)
            return
    raise ServiceError(Reason.UNAUTHENTICATED, "the call did not come through the gateway")


async def abort(context: Context, error: ServiceError) -> NoReturn:
    """Ends a call with the error's status code and details."""
    details = ((STATUS_DETAILS_KEY, error.to_status().SerializeToString()),)
    await context.abort(error.code, error.message, details)


def as_service_error(error: Exception, method: str) -> ServiceError:
    """Converts any exception for the caller. An unexpected one is logged, and its text hidden."""
    if isinstance(error, ServiceError):
        return error
    if isinstance(error, grpc.aio.AioRpcError):
        return ServiceError.from_rpc(error)
    log.error("unexpected error", method=method, exc_info=error)
    return ServiceError(Reason.INTERNAL, "an internal error; the service's log has the cause")


class ErrorInterceptor(grpc.aio.ServerInterceptor):
    """Sends every exception in the one error shape, and never leaks an unexpected one's text."""

    def __init__(self, *, observed: bool = True) -> None:
        self._observed = observed

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None:
            return None
        method = without_level(handler_call_details.method)

        observing: contextlib.AbstractContextManager[object] = contextlib.nullcontext()
        if self._observed:
            observing = calls.observe_call(method, handler_call_details.invocation_metadata)
        return with_error_shape(handler, method, observing)


def with_error_shape(
    handler: Any, method: str, observing: contextlib.AbstractContextManager[object]
) -> Any:
    """Wraps a method's handler to run inside `observing`, and send errors in the one shape."""
    streaming = handler.unary_stream or handler.stream_stream
    single = handler.unary_unary or handler.stream_unary

    async def reply(request: Any, context: Context) -> Any:
        try:
            with observing:
                return await single(request, context)
        except grpc.aio.AbortError:
            raise
        except Exception as error:
            await abort(context, as_service_error(error, method))

    async def stream(request: Any, context: Context) -> None:
        try:
            with observing:
                responses = streaming(request, context)
                if not isinstance(responses, AsyncIterator):
                    await responses
                    return
                # Closed here, so that a handler's clean-up does not wait for the collector.
                async with contextlib.aclosing(responses):  # type: ignore[type-var]
                    async for response in responses:
                        await context.write(response)
        except grpc.aio.AbortError:
            raise
        except Exception as error:
            if not context.cancelled() and not isinstance(error, grpc.aio.InternalError):
                await abort(context, as_service_error(error, method))

    kind = "_".join(
        "stream" if streams else "unary"
        for streams in (handler.request_streaming, handler.response_streaming)
    )
    return handler._replace(**{kind: stream if streaming else reply})
