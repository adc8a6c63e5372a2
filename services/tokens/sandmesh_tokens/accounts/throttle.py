"""Rate-limits password guesses, in the same way whether or not an account exists."""

import asyncio
import hmac
import math
import time
from collections.abc import Awaitable, Callable
from weakref import WeakValueDictionary

import sqlalchemy as sa

from sandmesh_common.database import Database
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import failures


class LoginThrottle:
    """Counts failed logins, and backs off exponentially after too many.

    The counts are rows, so that neither a second replica nor a restart gives more tries.
    """

    def __init__(self, database: Database, secret: bytes) -> None:
        self._database = database
        self._secret = secret
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def guard(
        self,
        account: str,
        address: str,
        check: Callable[[], Awaitable[bool]],
        *,
        clock: Callable[[], float] = time.time,
    ) -> bool:
        """Runs a password check, or raises `RATE_LIMITED` if it is too soon for another.

        An account has one check at a time, so that parallel logins do not add up.
        """
        allowances = {
            self._key(account, address): limits.FREE_FAILURES_PER_ADDRESS,
            self._key(account): limits.FREE_FAILURES_PER_ACCOUNT,
        }
        reset = failures.delete().where(failures.c.id.in_(allowances))
        async with self._locks.setdefault(account, asyncio.Lock()):
            # Counted in advance, so that hanging up on a slow answer does not make a guess free.
            await self._write(lambda sql: _count_failure(sql, allowances, clock()))
            if matches := await check():
                await self._write(lambda sql: sql.execute(reset).close())
            return matches

    async def _write(self, work: Callable[[sa.Connection], None]) -> None:
        # An admin must be able to log in to free a full disk.
        await self._database.write(work, durable=False, allow_on_full_disk=True)

    def _key(self, *parts: str) -> bytes:
        # A keyed hash, since people type their password where the name belongs.
        return hmac.digest(self._secret, repr(parts).encode(), "sha256")


def _count_failure(sql: sa.Connection, allowances: dict[bytes, int], now: float) -> None:
    """Records a failed attempt, or raises if it is too soon for another."""
    own = failures.c.id.in_(allowances)
    recent = failures.select().where(own, failures.c.time > now - limits.FORGET_FAILURES_SECONDS)
    numbers, wait = dict.fromkeys(allowances, 0), 0.0
    for row in sql.execute(recent).all():
        numbers[row.id] = row.number
        if (excess := row.number - allowances[row.id]) >= 0:
            delay = min(math.ldexp(1, min(excess, 32)), limits.MAX_LOGIN_DELAY_SECONDS)
            wait = max(wait, row.time + delay - now)
    if wait > 0:
        raise ServiceError(
            Reason.RATE_LIMITED,
            f"too many failed attempts; try again in {math.ceil(wait)} s",
            retry_after=wait,
        )
    sql.execute(failures.delete().where(own))
    rows = [{"id": key, "number": number + 1, "time": now} for key, number in numbers.items()]
    sql.execute(failures.insert(), rows)


def prune(sql: sa.Connection, now: float) -> None:
    """Deletes expired failure counts, and the oldest of those over the table's limit."""
    newest = sa.select(failures.c.time).order_by(failures.c.time.desc())
    first_excess = sql.scalar(newest.offset(limits.MAX_THROTTLED_ACCOUNTS).limit(1))
    oldest = now - limits.FORGET_FAILURES_SECONDS
    if first_excess is not None:
        oldest = max(oldest, first_excess)
    sql.execute(failures.delete().where(failures.c.time <= oldest))
