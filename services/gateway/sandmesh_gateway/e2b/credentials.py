"""Turns E2B's credentials into native tokens, which never leave the gateway.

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
from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_common.telemetry import calls
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.native import ClientRequest, NativeClient
from sandmesh_gateway.limits import MAX_CACHED_TOKENS, REQUEST_SECONDS
from sandmesh_gateway.lru import LruCache
from sandmesh_gateway.rpc.proxy import Proxy


@dataclass(frozen=True)
class Account:
    """The access that an API key gives: a native client that acts as the key."""

    native: NativeClient
    caller: Caller
    credentials: "Credentials"

    def has_scope(self, scope: Scope.ValueType) -> bool:
        return isinstance(self.caller.identity, Principal) and scope in self.caller.identity.scopes


@dataclass(frozen=True)
class SandboxAccess:
    """The access that a sandbox token or a signed URL gives. Every call names that sandbox."""

    sandbox_id: str
    # For management calls.
    native: NativeClient
    caller: Caller
    credentials: "Credentials"

    async def session(self) -> NativeClient:
        """A client for the sandbox's session, which covers its processes and files."""

        async def open_one() -> str:
            return str((await self.native.call("CreateSession", sandbox=True, shared=True)).token)

        name = ("session", self.caller.identity.credential_id, self.sandbox_id)
        token, caller = await self.credentials.token(name, open_one)

        async def fixed_token() -> str:
            return token

        session_id = getattr(caller.identity, "session_id", "")
        return NativeClient(self.native.incoming, fixed_token, {"session_id": session_id})

    @contextlib.asynccontextmanager
    async def until_revoked(self) -> AsyncIterator[None]:
        """Interrupts its body if the credential is revoked.

        It is for a stream that waits on its client, and so has no native call that would end.
        """
        proxy = self.native.incoming.proxy
        proxy.verifier.check_not_revoked(self.caller)
        with proxy.open_calls.track(self.caller) as call:
            async with call.interruptible():
                yield


class Credentials:
    """Exchanges API keys, sandbox tokens and signatures for native tokens, and caches those."""

    def __init__(self, settings: GatewaySettings, proxy: Proxy, rate_limiter: RateLimiter) -> None:
        self.settings = settings
        self._proxy = proxy
        self._rate_limiter = rate_limiter
        self._search_limiter = RateLimiter(limits.SEARCHES_PER_SECOND)
        self._search_lock = asyncio.Lock()
        self._next_search_time = 0.0
        self._tokens: LruCache[bytes, str] = LruCache(MAX_CACHED_TOKENS)

    async def account(self, incoming: ClientRequest, api_key: str) -> Account:
        if not api_key.startswith(("e2b_", "smk_")):
            raise _unauthenticated("send an API key as `X-API-Key`; `sandmesh env --e2b` has one")

        async def exchange() -> str:
            answer = await NativeClient(incoming).call(
                "ExchangeApiKey", api_key=f"smk_{api_key[4:]}"
            )
            return str(answer.access_token)

        current = functools.partial(self.token, ("key", api_key), exchange)
        _, caller = await current()
        return Account(
            NativeClient(incoming, functools.partial(_token_only, current)), caller, self
        )

    async def access_by_token(
        self, incoming: ClientRequest, sandbox_id: str, token: str
    ) -> SandboxAccess:
        if not token:
            raise _unauthenticated(
                "send the sandbox's token as `X-Access-Token`; only a key with `exec` is given one"
            )

        request = pb.RedeemSandboxTokenRequest(sandbox_id=sandbox_id, token=token)
        return await self._sandbox_access(incoming, request)

    async def access_by_traffic_token(
        self, incoming: ClientRequest, sandbox_id: str, token: str
    ) -> SandboxAccess:
        """The caller must use it only for what a traffic token may do."""
        request = pb.RedeemSandboxTokenRequest(sandbox_id=sandbox_id, traffic_token=token)
        return await self._sandbox_access(incoming, request)

    async def access_by_signature(
        self, incoming: ClientRequest, sandbox_id: str, signature: pb.TokenSignature
    ) -> SandboxAccess:
        request = pb.RedeemSandboxTokenRequest(sandbox_id=sandbox_id, signature=signature)
        if not sandbox_id:
            request.sandbox_id = await self._search(incoming, request)
        return await self._sandbox_access(incoming, request)

    async def issue(
        self, account: Account, sandbox_id: str, *, public_ports: bool
    ) -> pb.IssueSandboxTokenResponse:
        """Issues what E2B clients know as `envdAccessToken` and `trafficAccessToken`."""
        request = pb.IssueSandboxTokenRequest(sandbox_id=sandbox_id, public_ports=public_ports)
        issued: pb.IssueSandboxTokenResponse = await self._call_controller(
            "IssueSandboxToken", request, account.caller.metadata
        )
        # The one grant that no public method makes, and so the proxy does not record.
        incoming = account.native.incoming
        self._proxy.admission.audit_log.record(
            "/sandmesh.internal.v1.SandboxTokenService/IssueSandboxToken",
            account.caller,
            "OK",
            address=incoming.address,
            request_id=calls.request_id_in(incoming.headers),
            resources={"sandbox_id": sandbox_id} | ({"exposure": "public"} if public_ports else {}),
        )
        return issued

    async def has_public_ports(self, account: Account, sandbox_id: str) -> bool:
        if not self.settings.e2b_public_ports:
            return False
        request = pb.GetPortExposureRequest(sandbox_id=sandbox_id)
        answer = await self._call_controller("GetPortExposure", request, account.caller.metadata)
        return bool(answer.public)

    async def token(self, name: object, fetch: Callable[[], Awaitable[str]]) -> tuple[str, Caller]:
        """The token cached under `name`, or one from `fetch` if it is invalid or near expiry."""
        key = hashlib.sha256(repr(name).encode()).digest()
        if cached := self._tokens.get(key):
            try:
                caller = self._proxy.verifier.authenticate(f"Bearer {cached}")
                if time.time() < caller.expire_time - limits.TOKEN_MARGIN_SECONDS:
                    return cached, caller
            except ServiceError:
                # Perhaps only its signing key or its session was withdrawn.
                pass
        token = await fetch()
        self._tokens.put(key, token)
        return token, self._proxy.verifier.authenticate(f"Bearer {token}")

    def count_attempt(self, source: str) -> None:
        """Rate-limits the credentials that only the controller can check."""
        self._rate_limiter.take(source, time.monotonic())

    async def _sandbox_access(
        self, incoming: ClientRequest, proof: pb.RedeemSandboxTokenRequest
    ) -> SandboxAccess:
        async def redeem() -> str:
            return (await self._redeem(incoming, proof)).access_token.access_token

        sandbox_id = proof.sandbox_id
        current = functools.partial(self.token, ("sandbox", proof.SerializeToString()), redeem)
        _, caller = await current()
        native = NativeClient(
            incoming, functools.partial(_token_only, current), {"sandbox_id": sandbox_id}
        )
        return SandboxAccess(sandbox_id, native, caller, self)

    async def _search(self, incoming: ClientRequest, request: pb.RedeemSandboxTokenRequest) -> str:
        """Asks the controller which sandbox a signature is for, when the request names none."""
        self._search_limiter.take(incoming.address, time.monotonic())
        try:
            # One at a time, so that unauthenticated callers cannot occupy the controller.
            async with asyncio.timeout(limits.RETRY_SECONDS), self._search_lock:
                await asyncio.sleep(self._next_search_time - time.monotonic())
                began = time.monotonic()
                # This stands if the client hangs up, since the controller goes on searching.
                self._next_search_time = began + limits.ABANDONED_SEARCH_SECONDS
                try:
                    found = await self._redeem(incoming, request)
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
        self, incoming: ClientRequest, request: pb.RedeemSandboxTokenRequest
    ) -> pb.RedeemSandboxTokenResponse:
        self.count_attempt(f"sandbox tokens/{incoming.address}")
        try:
            answer: pb.RedeemSandboxTokenResponse = await self._call_controller(
                "RedeemSandboxToken", request
            )
        except ServiceError as error:
            await self._proxy.admission.refuse(error, f"sandbox tokens/{incoming.address}")
        return answer

    async def _call_controller(
        self, method: str, request: object, *metadata: tuple[str, bytes]
    ) -> Any:
        return await self._proxy.backends.call_service(
            Service.CONTROLLER,
            lambda channel: getattr(SandboxTokenServiceStub(channel), method)(
                request, metadata=metadata, timeout=REQUEST_SECONDS
            ),
        )


async def _token_only(current: Callable[[], Awaitable[tuple[str, Caller]]]) -> str:
    return (await current())[0]


def _unauthenticated(message: str) -> ServiceError:
    return ServiceError(Reason.UNAUTHENTICATED, message)
