# Generated from sandmesh/_async/connection.py by scripts/generate. DO NOT EDIT.
"""The connection that a client shares with its handles: transports, credential and paging."""

import threading
from collections.abc import Callable, Generator
from typing import Any, TypeVar

from google.longrunning.operations_pb2 import Operation
from google.protobuf.message import Message

from sandmesh import _limits
from sandmesh._config import Config, Endpoint
from sandmesh._convert import to_message, to_record
from sandmesh._retry import Token
from sandmesh._status import error_from_status
from sandmesh._sync import runtime
from sandmesh._sync.transport import Transport
from sandmesh.errors import AuthenticationError, ConfigurationError
from sandmesh.v1 import operations_pb2, tokens_pb2

M = TypeVar("M", bound=Message)
T = TypeVar("T")


class ManagementCredential:
    """Supplies tokens for the management plane.

    A login's token is used as it was given. An API key is exchanged for a service token, and again
    whenever that is about to expire.
    """

    def __init__(self, transport: Transport, api_key: str, access_token: str | None) -> None:
        self._transport = transport
        self._api_key = api_key
        self._access_token = access_token
        self._exchanged: Token | None = None
        self._lock = runtime.Lock()

    def token(self) -> str:
        if self._access_token:
            return self._access_token
        if not self._api_key:
            raise ConfigurationError(
                "no API key: start a local stack with `sudo sandmesh up`, "
                "or set SANDMESH_URL and SANDMESH_API_KEY"
            )
        with self._lock:
            token = self._exchanged
            if token is None or not token.is_fresh:
                request = to_message(tokens_pb2.ExchangeApiKeyRequest, api_key=self._api_key)
                reply = self._transport.attempt(
                    request, tokens_pb2.AccessToken, "", _limits.KEY_EXCHANGE_SECONDS
                )
                token = Token.expiring(reply.access_token, reply.expire_time.seconds)
                self._exchanged = token
            return token.value

    def discard(self, token: str, error: AuthenticationError) -> bool:
        cached = self._exchanged
        if cached and cached.value == token:
            self._exchanged = None
        return not self._access_token


class Connection:
    """Makes management-plane calls, and keeps a transport for each data-plane address."""

    def __init__(self, config: Config, access_token: str | None, retry_timeout: float) -> None:
        self.config = config
        self.retry_timeout = retry_timeout
        self.management = Transport(config.endpoint, retry_timeout, config.roots)
        self.credential = ManagementCredential(self.management, config.api_key, access_token)
        self._data_planes: dict[Endpoint, Transport] = {}
        self._data_planes_lock = threading.Lock()

    def data_plane(self, session_url: str) -> Transport:
        """Returns the transport for a session's URL, unless the configuration overrides it."""
        self.management.check_open()
        if not (session_url or self.config.data_endpoint):
            raise ConfigurationError(
                "the server knows no address of its data plane that this machine can reach; its"
                " operator must open SANDMESH_DATA_LISTEN, or behind a proxy set"
                " SANDMESH_PUBLIC_DATA_URL. If you have a tunnel to it, set SANDMESH_DATA_URL"
            )
        endpoint = self.config.data_endpoint or Endpoint.parse(session_url, "the session's url")
        with self._data_planes_lock:
            if endpoint not in self._data_planes:
                self._data_planes[endpoint] = Transport(
                    endpoint, self.retry_timeout, self.config.roots
                )
                # A server gave this address, so silence there is a restart and not a typo.
                self._data_planes[endpoint].was_reached = not self.config.data_endpoint
            return self._data_planes[endpoint]

    def call(
        self,
        request: Message,
        reply: type[M],
        *,
        timeout: float = _limits.CALL_SECONDS,
        deadline: float | None = None,
    ) -> M:
        """Makes a management-plane call, with retries. `deadline` is on the monotonic clock."""
        return self.management.call(
            request, reply, self.credential, timeout=timeout, deadline=deadline
        )

    def fetch(self, request: Message, reply: type[Message], record: type[T]) -> T:
        """Makes a call, and converts its reply to a `record`."""
        return to_record(record, self.call(request, reply))

    def follow(self, resume: Callable[[], Message], reply: type[M]) -> Generator[M, None, None]:
        """Streams replies, and reconnects with the request from `resume()` after each failure."""
        return self.management.follow(resume, reply, self.credential)

    def pages(self, request: Any, reply: type[M]) -> list[M]:
        """Returns every page of a list call."""
        pages = []
        while True:
            page: Any = self.call(request, reply)
            pages.append(page)
            if not page.next_page_token:
                return pages
            request.page_token = page.next_page_token

    def fetch_all(self, request: Message, reply: type[Message], record: type[T]) -> list[T]:
        """Returns every item of a list call as a `record`. Items are the reply's first field."""
        items = reply.DESCRIPTOR.fields_by_number[1].name
        pages = self.pages(request, reply)
        return [to_record(record, item) for page in pages for item in getattr(page, items)]

    def begin_operation(self, request: Any, *, deadline: float | None = None) -> Operation:
        """Starts an operation, and gives it one long poll's time to end in the same call."""
        request.wait.FromSeconds(int(_limits.OPERATION_WAIT_SECONDS))
        return self.call(request, Operation, deadline=deadline)

    def run_operation(
        self, request: Message, result: type[M], *, deadline: float | None = None
    ) -> M:
        """Starts an operation and waits for its result."""
        operation = self.begin_operation(request, deadline=deadline)
        return self.wait_for_result(operation, result, deadline=deadline)

    def wait_for_result(
        self, operation: Operation, result: type[M], *, deadline: float | None = None
    ) -> M:
        """Long-polls an operation until it ends, then returns its result or raises its error."""
        # The server ends every operation by its deadline, so this loop ends too.
        while not operation.done:
            wait = _limits.OPERATION_WAIT_SECONDS
            request = to_message(
                operations_pb2.WaitOperationRequest, name=operation.name, timeout=wait
            )
            operation = self.management.call(
                request, Operation, self.credential, timeout=wait * 1.5, deadline=deadline
            )
        if operation.HasField("error"):
            raise error_from_status(operation.error)
        return result.FromString(operation.response.value)

    def close(self) -> None:
        for transport in (self.management, *self._data_planes.values()):
            transport.close()
