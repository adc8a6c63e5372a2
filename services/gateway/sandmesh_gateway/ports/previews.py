"""Resolves previews through the controller, and caches each until its token expires."""

import asyncio
import contextlib
import hmac
import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import previews_pb2 as pb
from sandmesh_common.internal.v1.previews_pb2_grpc import PreviewAccessServiceStub
from sandmesh_common.previews import digest
from sandmesh_common.rpc import Service
from sandmesh_gateway.auth.budgets import Budgets
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.limits import READ_COST, REQUEST_SECONDS
from sandmesh_gateway.lru import LruCache
from sandmesh_gateway.ports import limits
from sandmesh_gateway.rpc.backends import Backends


@dataclass(frozen=True)
class Preview:
    """A resolved preview: the session that it uses, and who may open it."""

    caller: Caller
    public: bool
    cookie_hash: bytes
    expire_time: float

    def accepts(self, cookies: Iterable[str]) -> bool:
        return any(hmac.compare_digest(digest(cookie), self.cookie_hash) for cookie in cookies)


class Previews:
    """A cache of previews by label, which begins a preview's host name, and of E2B's ports."""

    def __init__(
        self, backends: Backends, verifier: Verifier, rate_limiter: RateLimiter, costs: Budgets
    ) -> None:
        self._costs = costs
        self._backends = backends
        self._verifier = verifier
        self._rate_limiter = rate_limiter
        self._cache: LruCache[str, pb.ResolvePreviewResponse] = LruCache(limits.MAX_CACHED_PREVIEWS)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def find(self, label: str, address: str) -> Preview:
        return await self._resolve(pb.ResolvePreviewRequest(label=label), address)

    async def find_port(self, port: pb.SandboxPort, address: str) -> Preview:
        """Resolves a port that is named by its sandbox. Raises unless this visitor may have it."""
        return await self._resolve(pb.ResolvePreviewRequest(port=port), address)

    async def _resolve(self, request: pb.ResolvePreviewRequest, address: str) -> Preview:
        # A public answer is kept without the token, which nobody has checked.
        name = f"{request.label} {request.port.sandbox_id} {request.port.port}"
        private_name = f"{name} {digest(request.port.traffic_token).hex()}"
        # A page asks for many things at once, and the controller need be asked for only one.
        async with self._locks.setdefault(private_name, asyncio.Lock()):
            if preview := self._cached(name) or self._cached(private_name):
                return preview
            answer: pb.ResolvePreviewResponse = await self._call_controller(
                "ResolvePreview", request, address
            )
            # Do not cache it while its ticket is unused: another gateway may redeem that.
            if answer.public or answer.cookie_hash or request.HasField("port"):
                self._cache.put(name if answer.public else private_name, answer)
            return self._verified(answer)

    def _cached(self, name: str) -> Preview | None:
        # Perhaps only its signing key was withdrawn, or its token has expired.
        with contextlib.suppress(ServiceError):
            if cached := self._cache.get(name):
                preview = self._verified(cached)
                good_until = min(preview.caller.expire_time, preview.expire_time)
                if time.time() < good_until - limits.TOKEN_MARGIN_SECONDS:
                    return preview
        return None

    async def redeem(self, label: str, ticket: str, address: str) -> pb.RedeemTicketResponse:
        """Exchanges a link's single-use ticket for a cookie."""
        request = pb.RedeemTicketRequest(label=label, ticket=ticket)
        answer: pb.RedeemTicketResponse = await self._call_controller(
            "RedeemTicket", request, address
        )
        return answer

    def _verified(self, answer: pb.ResolvePreviewResponse) -> Preview:
        try:
            caller = self._verifier.authenticate(f"Bearer {answer.token}")
        except ServiceError as error:
            if error.reason is Reason.TOKEN_REVOKED:
                raise ServiceError(Reason.NOT_FOUND, "this preview has been revoked") from None
            raise
        expire_time = answer.expire_time.ToMilliseconds() / 1000 or math.inf
        return Preview(caller, answer.public, answer.cookie_hash, expire_time)

    async def _call_controller(self, method: str, request: object, address: str) -> Any:
        self._rate_limiter.take(f"previews/{address}", time.monotonic())
        # Anyone can name a preview that does not exist.
        self._costs.take(f"preview lookups/{address}", READ_COST)
        return await self._backends.call_service(
            Service.CONTROLLER,
            lambda channel: getattr(PreviewAccessServiceStub(channel), method)(
                request, timeout=REQUEST_SECONDS
            ),
        )
