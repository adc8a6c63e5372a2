"""Turns E2B's two credentials into native tokens, which never leave the gateway.

Everything here is a cache. Each token is verified again, and so can be revoked, on every use.
"""

import asyncio
import contextlib
import functools
import hashlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sandmesh.v1.permissions_pb2 import Scope
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import sandbox_tokens_pb2 as pb
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.sandbox_tokens_pb2_grpc import SandboxTokenServiceStub
from sandmesh_common.rpc import Service
from sandmesh_common.telemetry import calls
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.native import Native, Origin
from sandmesh_gateway.limits import MAX_CACHED_TOKENS, REQUEST_SECONDS
from sandmesh_gateway.lru import Recent
from sandmesh_gateway.rpc.proxy import Proxy


@dataclass(frozen=True)
class Account:
    """What the holder of an API key can do."""

    native: Native
    caller: Caller
    credentials: "Credentials"

    def may(self, scope: Scope.ValueType) -> bool:
        return isinstance(self.caller.identity, Principal) and scope in self.caller.identity.scopes


@dataclass(frozen=True)
class Guest:
    """What the holder of a sandbox token can do. Each call that it offers names that sandbox."""

    sandbox_id: str
    # For management calls.
    native: Native
    caller: Caller
    credentials: "Credentials"

    async def files(self) -> Native:
        return await self._session("files", files=True)

    async def process(self, process_id: str) -> Native:
        return await self._session(process_id, process_id=process_id)

    @contextlib.asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        """For a stream that waits on its client, and so has no native call that would end."""
        proxy = self.native.origin.proxy
        proxy.verifier.check_standing(self.caller)
        with proxy.open_calls.track(self.caller) as call:
            async with call.unless_ended():
                yield

    def attached(self, session_id: str, token: str) -> Native:
        async def fixed_token() -> str:
            return token

        return Native(self.native.origin, fixed_token, {"session_id": session_id})

    async def _session(self, name: str, **target: object) -> Native:
        async def open_one() -> str:
            return str((await self.native.call("CreateSession", **target)).token)

        token, caller = await self.credentials.token(
            ("session", self.caller.identity.credential_id, self.sandbox_id, name), open_one
        )
        return self.attached(getattr(caller.identity, "session_id", ""), token)


class Credentials:
    def __init__(self, proxy: Proxy, rates: RateLimiter) -> None:
        self._proxy = proxy
        self._rates = rates
        self._search_rates = RateLimiter(limits.SEARCHES_PER_SECOND)
        self._searching = asyncio.Lock()
        self._next_search_time = 0.0
        self._tokens: Recent[bytes, str] = Recent(MAX_CACHED_TOKENS)

    async def account(self, origin: Origin, api_key: str) -> Account:
        if not api_key.startswith(("e2b_", "smk_")):
            raise _unauthenticated("send an API key as `X-API-Key`; `sandmesh env --e2b` has one")

        async def exchange() -> str:
            answer = await Native(origin).call("ExchangeApiKey", api_key=f"smk_{api_key[4:]}")
            return str(answer.access_token)

        current = functools.partial(self.token, ("key", api_key), exchange)
        _, caller = await current()
        return Account(Native(origin, functools.partial(_first, current)), caller, self)

    async def guest(self, origin: Origin, sandbox_id: str, token: str) -> Guest:
        if not token:
            raise _unauthenticated(
                "send the sandbox's token as `X-Access-Token`; only a key with `exec` is given one"
            )

        async def redeem() -> str:
            request = pb.RedeemSandboxTokenRequest(sandbox_id=sandbox_id, token=token)
            return (await self._redeem(origin, request)).access_token.access_token

        return await self._guest(origin, sandbox_id, ("sandbox", sandbox_id, token), redeem)

    async def signer(self, origin: Origin, sandbox_id: str, signature: pb.TokenSignature) -> Guest:
        request = pb.RedeemSandboxTokenRequest(sandbox_id=sandbox_id, signature=signature)
        if not sandbox_id:
            request.sandbox_id = await self._search(origin, request)

        async def redeem() -> str:
            return (await self._redeem(origin, request)).access_token.access_token

        name = ("signature", request.SerializeToString())
        return await self._guest(origin, request.sandbox_id, name, redeem)

    async def issue(self, account: Account, sandbox_id: str) -> str:
        request = pb.IssueSandboxTokenRequest(sandbox_id=sandbox_id)
        issued = await self._ask("IssueSandboxToken", request, account.caller.metadata)
        # The one grant that no public method makes, and so the proxy does not record.
        origin = account.native.origin
        self._proxy.gate.trail.record(
            "/sandmesh.internal.v1.SandboxTokenService/IssueSandboxToken",
            account.caller,
            "OK",
            address=origin.address,
            request_id=calls.request_id_in(origin.headers),
            resources={"sandbox_id": sandbox_id},
        )
        return str(issued.token)

    async def token(self, name: object, fetch: Callable[[], Awaitable[str]]) -> tuple[str, Caller]:
        key = hashlib.sha256(repr(name).encode()).digest()
        if known := self._tokens.get(key):
            try:
                caller = self._proxy.verifier.authenticate(f"Bearer {known}")
                if time.time() < caller.expire_time - limits.TOKEN_MARGIN_SECONDS:
                    return known, caller
            except ServiceError:
                # Perhaps only its signing key or its session was withdrawn.
                pass
        token = await fetch()
        self._tokens.put(key, token)
        return token, self._proxy.verifier.authenticate(f"Bearer {token}")

    async def _guest(
        self, origin: Origin, sandbox_id: str, name: object, redeem: Callable[[], Awaitable[str]]
    ) -> Guest:
        current = functools.partial(self.token, name, redeem)
        _, caller = await current()
        native = Native(origin, functools.partial(_first, current), {"sandbox_id": sandbox_id})
        return Guest(sandbox_id, native, caller, self)

    async def _search(self, origin: Origin, request: pb.RedeemSandboxTokenRequest) -> str:
        self._search_rates.take(origin.address, time.monotonic())
        try:
            # One at a time, so that strangers cannot occupy the controller.
            async with asyncio.timeout(limits.PATIENCE_SECONDS), self._searching:
                await asyncio.sleep(self._next_search_time - time.monotonic())
                began = time.monotonic()
                # This stands if the client hangs up, since the controller goes on searching.
                self._next_search_time = began + limits.ABANDONED_SEARCH_SECONDS
                try:
                    found = await self._redeem(origin, request)
                except ServiceError:
                    took = time.monotonic() - began
                    self._next_search_time = began + took / limits.FAILED_SEARCH_SHARE
                    raise
                self._next_search_time = 0.0
                return found.sandbox_id
        except TimeoutError:
            raise ServiceError(
                Reason.RATE_LIMITED, "too many signed URLs are waiting; send `E2b-Sandbox-Id` too"
            ) from None

    async def _redeem(
        self, origin: Origin, request: pb.RedeemSandboxTokenRequest
    ) -> pb.RedeemSandboxTokenResponse:
        self._rates.take(f"sandbox tokens/{origin.address}", time.monotonic())
        answer: pb.RedeemSandboxTokenResponse = await self._ask("RedeemSandboxToken", request)
        return answer

    async def _ask(self, method: str, request: object, *metadata: tuple[str, bytes]) -> Any:
        return await self._proxy.backends.call_service(
            Service.CONTROLLER,
            lambda channel: getattr(SandboxTokenServiceStub(channel), method)(
                request, metadata=metadata, timeout=REQUEST_SECONDS
            ),
        )


async def _first(current: Callable[[], Awaitable[tuple[str, Caller]]]) -> str:
    return (await current())[0]


def _unauthenticated(message: str) -> ServiceError:
    return ServiceError(Reason.UNAUTHENTICATED, message)
