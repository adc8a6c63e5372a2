"""The right to attach to one process, one port or a sandbox's files, kept current."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandmesh import _limits
from sandmesh._async import runtime
from sandmesh._async.connection import Connection
from sandmesh._async.streams import Duplex
from sandmesh._async.transport import Transport
from sandmesh._convert import to_message
from sandmesh._retry import Token
from sandmesh.errors import AuthenticationError, NotFoundError
from sandmesh.v1 import sessions_pb2

M = TypeVar("M", bound=Message)


class Session:
    """Opens on first use, unless the process's start already gave one."""

    def __init__(
        self,
        connection: Connection,
        sandbox_id: str,
        process_id: str | None = None,
        granted: sessions_pb2.Session | None = None,
        *,
        files: bool | None = None,
        port: int | None = None,
    ) -> None:
        self._connection = connection
        self._target = to_message(
            sessions_pb2.CreateSessionRequest,
            sandbox_id=sandbox_id,
            process_id=process_id,
            files=files,
            port=port,
        )
        self._granted = granted
        self._token = _token_of(granted) if granted else None
        self._auth_error: AuthenticationError | None = None
        self._lock = runtime.Lock()

    async def call(
        self,
        request: Any,
        reply: type[M],
        *,
        timeout: float | None = _limits.CALL_SECONDS,
        deadline: float | None = None,
    ) -> M:
        transport, request.session_id = await self._open()
        return await transport.call(request, reply, self, timeout=timeout, deadline=deadline)

    async def follow(
        self,
        resume: Callable[[str], Message],
        reply: type[M],
        may_end: bool,
        deadline: float | None,
    ) -> AsyncGenerator[M, None]:
        transport, session_id = await self._open()
        return transport.follow(
            lambda: resume(session_id), reply, self, may_end=may_end, deadline=deadline
        )

    async def bidi_stream(
        self,
        begin: Callable[[str], tuple[Message, AsyncIterator[Message]]],
        reply: type[M],
        may_repeat: Callable[[], bool],
    ) -> AsyncGenerator[M, None]:
        transport, session_id = await self._open()
        return transport.bidi_stream(lambda: begin(session_id), reply, self, may_repeat)

    async def duplex(self, first: Callable[[str], Message], reply: type[Message]) -> Duplex:
        transport, session_id = await self._open()
        return await transport.duplex(first(session_id), reply, self)

    async def open(self) -> None:
        await self._open()

    async def token(self) -> str:
        async with self._lock:
            token = self._token
            if token is None or not token.is_fresh:
                token = await self._renew()
            return token.value

    def discard(self, token: str, error: AuthenticationError) -> bool:
        cached = self._token
        if cached and cached.value == token:
            self._token = None
        self._auth_error = error
        return True

    async def _open(self) -> tuple[Transport, str]:
        async with self._lock:
            if self._granted and not (self._token and self._token.is_fresh):
                try:
                    await self._renew()
                except NotFoundError:
                    # The server forgets a session that nobody has used for long.
                    self._granted = None
            if self._granted is None:
                request = sessions_pb2.CreateSessionRequest()
                request.CopyFrom(self._target)
                self._granted = await self._connection.call(request, sessions_pb2.Session)
                self._token = _token_of(self._granted)
            return self._connection.data_plane(self._granted.url), self._granted.id

    async def _renew(self) -> Token:
        session_id = self._granted.id if self._granted else ""
        request = sessions_pb2.RenewSessionRequest(session_id=session_id)
        try:
            renewed = await self._connection.call(request, sessions_pb2.Session)
        except NotFoundError:
            if self._auth_error and self._auth_error.reason == "TOKEN_REVOKED":
                raise self._auth_error from None
            raise
        self._auth_error = None
        self._token = token = _token_of(renewed)
        return token


def _token_of(session: sessions_pb2.Session) -> Token:
    return Token.expiring(session.token, session.expire_time.seconds)
