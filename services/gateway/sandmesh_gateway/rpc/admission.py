"""Admits or refuses each request, by the same checks in the same order over gRPC and HTTP."""

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.telemetry import calls
from sandmesh_gateway import limits
from sandmesh_gateway.audit.log import AuditLog
from sandmesh_gateway.auth import callers
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.methods import Method

T = TypeVar("T")

# Envoy sets this from the connection, replacing any that the client sent.
ADDRESS_HEADER = "x-envoy-external-address"


class Admission:
    """Checks a request's token, its rate limit, the audit backlog, and then its permission."""

    def __init__(self, verifier: Verifier, rate_limiter: RateLimiter, audit_log: AuditLog) -> None:
        self.audit_log = audit_log
        self._verifier = verifier
        self._rate_limiter = rate_limiter

    def admit(
        self, method: Method, headers: Mapping[str, Any], size: int, *, charge: bool = True
    ) -> Caller | None:
        """Returns the caller, or None for an anonymous method. Raises if the request is refused.

        Without `charge`, the request does not count against the rate limit.
        """
        if method.permission.anonymous:
            caller, rate_key = None, headers.get(ADDRESS_HEADER, "")
        else:
            caller = self._verifier.authenticate(headers.get("authorization", ""))
            rate_key = caller.identity.credential_id
        count = self._rate_limiter.take if charge else self._rate_limiter.require
        count(f"{method.plane}/{rate_key}", time.monotonic())
        # An operator must still be able to free a full disk, or end a leaked key.
        if self.audit_log.full and not method.handling.always_admitted:
            raise ServiceError(Reason.UNAVAILABLE, "the audit log cannot be written; try again")
        if caller is not None:
            self._authorize(method, caller, headers)
        elif size > limits.MAX_ANONYMOUS_REQUEST_BYTES:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"this request may be at most {limits.MAX_ANONYMOUS_REQUEST_BYTES >> 10} KiB",
            )
        return caller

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


async def run_check(size: int, check: Callable[[], T]) -> T:
    """Runs a check of `size` bytes, in a thread if it would hold up the event loop."""
    return check() if size <= limits.INLINE_CHECK_BYTES else await asyncio.to_thread(check)
