"""The bounds on password checks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh_common.database import open_database
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings import Settings
from sandmesh_tokens import limits
from sandmesh_tokens.accounts.passwords import Passwords
from sandmesh_tokens.accounts.throttle import LoginThrottle, prune
from sandmesh_tokens.db.schema import MIGRATIONS, failures
from tests.support import databases


@pytest.fixture(params=databases.BACKENDS)
async def database(tmp_path, request):
    with databases.database_settings(request.param, tmp_path) as chosen:
        async with open_database(Settings(home=tmp_path, **chosen), "tokens", MIGRATIONS) as opened:
            yield opened


@pytest.fixture
def throttle(database):
    return LoginThrottle(database, b"key")


async def guess(throttle, address, now, *, right=False, account="ada"):
    """The wait that is demanded, or 0 if the guess was checked."""
    try:
        await throttle.guard(account, address, lambda: asyncio.sleep(0, right), clock=lambda: now)
    except ServiceError as refusal:
        return refusal.retry_after
    return 0


async def test_the_wait_doubles_up_to_a_bound_and_spares_other_addresses(throttle):
    now, waits = 0.0, []
    for _ in range(limits.FREE_FAILURES_PER_ADDRESS):
        assert await guess(throttle, "a", now) == 0

    for _ in range(11):
        waits.append(await guess(throttle, "a", now))
        assert await guess(throttle, "b", now, right=True) == 0
        now += waits[-1]
        assert await guess(throttle, "a", now) == 0

    assert waits == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


async def test_guesses_from_many_addresses_add_up_until_a_success(throttle):
    for number in range(limits.FREE_FAILURES_PER_ACCOUNT):
        await guess(throttle, str(number), 0)

    assert await guess(throttle, "new", 0) == 1
    assert await guess(throttle, "new", 1, right=True) == 0
    assert await guess(throttle, "new", 1) == 0


async def test_parallel_guesses_at_two_replicas_get_no_more_tries_than_serial_ones(database):
    replicas = [LoginThrottle(database, b"key") for _ in range(2)]

    waits = await asyncio.gather(*(guess(each, "a", 0) for each in replicas * 10))

    assert waits.count(0) == limits.FREE_FAILURES_PER_ADDRESS


async def test_invented_accounts_are_forgotten_oldest_first(database, throttle, monkeypatch):
    monkeypatch.setattr(limits, "MAX_THROTTLED_ACCOUNTS", 4)
    for second in range(5):
        await guess(throttle, "a", second, account=f"invented {second}")

    await database.write(lambda sql: prune(sql, 5))

    kept = await database.read(lambda sql: sql.execute(failures.select()).all())
    assert sorted(row.time for row in kept) == [3, 3, 4, 4]


async def test_a_flood_of_checks_is_refused_rather_than_queued(monkeypatch):
    monkeypatch.setattr(limits, "MAX_WAITING_HASHES", 3)
    with ThreadPoolExecutor(1) as threads:
        passwords = Passwords(threads)
        checks = (passwords.matches(None, "guess") for _ in range(5))
        results = await asyncio.gather(*checks, return_exceptions=True)

    assert results[:3] == [False] * 3
    assert [error.reason for error in results[3:]] == [Reason.RATE_LIMITED] * 2
