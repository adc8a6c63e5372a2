"""Limits what each project's calls cost the services, and how many bad tokens an address may send.

One unit of cost is about a millisecond of the services' CPU. A call is admitted while its budget is
above zero, and is charged as its size becomes known, which may leave a debt. So no call is too
large ever to be admitted, and an expensive one delays those that follow it.
"""

import time
from collections.abc import Callable

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway import limits
from sandmesh_gateway.auth.callers import Caller, Kind
from sandmesh_gateway.lru import LruCache
from sandmesh_gateway.methods import Method, Plane


def too_many_bad_tokens() -> ServiceError:
    """The refusal by which Envoy knows a connection that floods. See `envoy/shedding.py`."""
    return ServiceError(
        Reason.RATE_LIMITED,
        "too many bad credentials came from this address; send a valid one",
        retry_after=limits.SHED_SECONDS,
    )


def base_cost(method: Method) -> float:
    """What a call costs before its size is counted."""
    if method.handling.cost:
        return method.handling.cost
    if method.plane is Plane.DATA:
        return limits.DATA_CALL_COST
    return limits.READ_COST if method.only_reads else limits.MUTATION_COST


def size_cost(method: Method, *, size: int, values: int = 0) -> float:
    """What a request or an answer costs on top, for its bytes and its values."""
    if method.plane is Plane.DATA or method.handling.carries_bulk:
        return values // limits.DATA_VALUES_PER_COST
    return size / limits.BYTES_PER_COST + values / limits.VALUES_PER_COST


def account_of(method: Method, caller: Caller | None, address: str) -> str:
    """The key of the budget that pays for a call."""
    if caller is None:
        return f"{method.path}/{address}"
    payer: str = method.plane
    if caller.kind is Kind.USER:
        # So that neither a leaked key nor a member can keep an admin from revoking it.
        payer = "admins" if getattr(caller.identity, "admin", False) else "users"
    return f"{payer}/{caller.identity.project_id}"


class Budgets:
    """A token bucket for each account, which may run into debt.

    The accounts of the project that `exempt_project` names at the time are not charged.
    """

    def __init__(self, per_second: float, exempt_project: Callable[[], str] = str) -> None:
        self._exempt_project = exempt_project
        self._per_second = per_second
        self._burst = per_second * limits.BUDGET_SECONDS
        # The balance, and when it was that.
        self._buckets: LruCache[str, tuple[float, float]] = LruCache(limits.MAX_RATE_BUCKETS)

    def require(self, account: str) -> None:
        """Refuses the call if the account has nothing left."""
        if (balance := self._balance(account, time.monotonic())) <= 0:
            raise ServiceError(
                Reason.RATE_LIMITED,
                f"these calls cost more than their budget of {self._per_second:g} a second; "
                "send fewer or smaller ones",
                # Rounded up to the millisecond that RetryInfo keeps.
                retry_after=-balance / self._per_second + 0.001,
            )

    def spend(self, account: str, cost: float) -> None:
        if (exempt := self._exempt_project()) and account.endswith(f"/{exempt}"):
            return
        now = time.monotonic()
        # The debt is bounded, so that it is paid off while a client still retries.
        self._buckets.put(account, (max(self._balance(account, now) - cost, -self._burst), now))

    def take(self, account: str, cost: float) -> None:
        self.require(account)
        self.spend(account, cost)

    def _balance(self, account: str, now: float) -> float:
        balance, then = self._buckets.get(account) or (self._burst, now)
        return min(self._burst, balance + (now - then) * self._per_second)
