"""Admits or refuses each request, by the same checks in the same order over gRPC and HTTP."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeVar

import grpc

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.telemetry import calls
from sandmesh_gateway import limits
from sandmesh_gateway.audit.log import AuditLog
from sandmesh_gateway.auth import budgets, callers
from sandmesh_gateway.auth.budgets import Budgets
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.methods import Method

T = TypeVar("T")

# Envoy sets this from the connection, replacing any that the client sent.
ADDRESS_HEADER = "x-envoy-external-address"


class Admission:
    """Checks a request's token, rate, permission and budget, and then the audit backlog."""

    def __init__(
        self,
        verifier: Verifier,
        rate_limiter: RateLimiter,
        audit_log: AuditLog,
        *,
        costs: Budgets,
        bad_tokens: Budgets,
    ) -> None:
        self.audit_log = audit_log
        self.costs = costs
        self._bad_tokens = bad_tokens
        self._verifier = verifier
        self._rate_limiter = rate_limiter
        self._delayed_bytes = 0

    async def admit(
        self, method: Method, headers: Mapping[str, Any], size: int, *, charge: bool = True
    ) -> Caller | None:
        """Returns the caller, or None for an anonymous method. Raises if the request is refused.

        Without `charge` it is a first check, of a request that will be admitted again.
        """
        address, caller = headers.get(ADDRESS_HEADER, ""), None
        if not method.permission.anonymous:
            caller = await self.authenticate(headers.get("authorization", ""), address, size)
        try:
            self._count_request(method, caller, address, charge=charge)
            self._check_permission(method, caller, headers, size)
            self._charge(method, caller, address, size, charge=charge)
        except ServiceError as error:
            if error.reason is Reason.RATE_LIMITED:
                await self._delay(size)
            raise
        # An operator must still be able to free a full disk, or end a leaked key.
        if self.audit_log.full and not method.handling.always_admitted:
            raise ServiceError(Reason.UNAVAILABLE, "the audit log cannot be written; try again")
        return caller

    def charge_check(
        self, method: Method, caller: Caller | None, address: str, values: int
    ) -> None:
        """Charges for the values that the check of a JSON request went through."""
        account = budgets.account_of(method, caller, address)
        self.costs.spend(f"checks/{account}", budgets.size_cost(method, size=0, values=values))

    async def authenticate(self, authorization: str, address: str, size: int = 0) -> Caller:
        """The caller for an `Authorization` header. A bad token counts against its address."""
        try:
            return self._verifier.authenticate(authorization)
        except ServiceError as error:
            await self.refuse(error, f"tokens/{address}", size)

    async def refuse(self, error: ServiceError, source: str, size: int = 0) -> NoReturn:
        """Raises `error`, or `RATE_LIMITED` if it is one bad credential too many from `source`."""
        if error.code is grpc.StatusCode.UNAUTHENTICATED:
            try:
                # By reason, so that beside a flood a client still learns that its token expired.
                self._bad_tokens.take(f"{error.reason.name}/{source}", 1)
            except ServiceError:
                await self._delay(size)
                raise budgets.too_many_bad_tokens() from None
        raise error

    def _count_request(
        self, method: Method, caller: Caller | None, address: str, *, charge: bool
    ) -> None:
        count = self._rate_limiter.take if charge else self._rate_limiter.require
        count(f"{method.plane}/{_sender(caller, address)}", time.monotonic())

    def _check_permission(
        self, method: Method, caller: Caller | None, headers: Mapping[str, Any], size: int
    ) -> None:
        """Refuses a call that is not allowed, at its sender's cost and not its project's."""
        try:
            if caller is not None:
                self._authorize(method, caller, headers)
            elif size > limits.MAX_ANONYMOUS_REQUEST_BYTES:
                raise ServiceError(
                    Reason.LIMIT_EXCEEDED,
                    f"this request may be at most {limits.MAX_ANONYMOUS_REQUEST_BYTES >> 10} KiB",
                )
        except ServiceError:
            account = f"refused/{_sender(caller, headers.get(ADDRESS_HEADER, ''))}"
            self.costs.take(account, limits.DATA_CALL_COST + size / limits.REFUSED_BYTES_PER_COST)
            raise

    def _charge(
        self, method: Method, caller: Caller | None, address: str, size: int, *, charge: bool
    ) -> None:
        account = budgets.account_of(method, caller, address)
        self.costs.require(account)
        cost = budgets.size_cost(method, size=size)
        if charge:
            self.costs.spend(account, budgets.base_cost(method) + cost)
        else:
            # Checking JSON is work too. A debt in the same account would refuse this very call.
            self.costs.take(f"checks/{account}", cost)

    async def _delay(self, size: int) -> None:
        """Holds a refusal back, unless too many are held already."""
        held = size + limits.DELAYED_CALL_BYTES
        if self._delayed_bytes + held <= limits.MAX_DELAYED_BYTES:
            self._delayed_bytes += held
            try:
                await asyncio.sleep(limits.REFUSAL_DELAY_SECONDS)
            finally:
                self._delayed_bytes -= held

    def _authorize(self, method: Method, caller: Caller, headers: Mapping[str, Any]) -> None:
        try:
            callers.authorize(method.permission, caller)
        except ServiceError as error:
            self.audit_log.record(
                method.path,
                caller,
                error.reason.name,
                address=headers.get(ADDRESS_HEADER, ""),
                request_id=calls.request_id_in(headers),
                merge_seconds=limits.AUDIT_REFUSAL_SECONDS,
            )
            raise


def _sender(caller: Caller | None, address: str) -> str:
    return caller.identity.credential_id if caller else address


async def run_check(size: int, check: Callable[[], T]) -> T:
    """Runs a check of `size` bytes, in a thread if it would hold up the event loop."""
    return check() if size <= limits.INLINE_CHECK_BYTES else await asyncio.to_thread(check)
