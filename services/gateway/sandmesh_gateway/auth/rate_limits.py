"""Limits request rates, with a token bucket for each caller."""

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway import limits
from sandmesh_gateway.lru import LruCache


class RateLimiter:
    """A token bucket for each key, all with the same rate."""

    def __init__(self, per_second: float) -> None:
        self._per_second = per_second
        self._burst = max(1.0, per_second * limits.BURST_SECONDS)
        # What was left in the bucket, and when.
        self._buckets: LruCache[str, tuple[float, float]] = LruCache(limits.MAX_RATE_BUCKETS)

    def require(self, key: str, now: float) -> float:
        """Refuses the call if the bucket is empty, without taking from it."""
        left, then = self._buckets.get(key) or (self._burst, now)
        left = min(self._burst, left + (now - then) * self._per_second)
        if left < 1:
            raise ServiceError(
                Reason.RATE_LIMITED,
                f"more than {self._per_second:g} requests a second; slow down",
                # Rounded up to the millisecond that RetryInfo keeps.
                retry_after=(1 - left) / self._per_second + 0.001,
            )
        return left

    def take(self, key: str, now: float) -> None:
        """Takes one request from the bucket, or refuses the call if it is empty."""
        self._buckets.put(key, (self.require(key, now) - 1, now))
