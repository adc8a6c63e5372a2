"""Work that concurrent samples share."""

import asyncio

import pytest

from sandmesh.providers.sharing import Shared


class Work:
    def __init__(self):
        self.began, self.may_end = asyncio.Event(), asyncio.Event()
        self.runs = self.cleaned = 0

    async def __call__(self):
        self.runs += 1
        self.began.set()
        try:
            await self.may_end.wait()
        except asyncio.CancelledError:
            await asyncio.sleep(0)
            self.cleaned += 1
            raise
        return self.runs


async def test_it_goes_on_while_anyone_waits_and_is_then_remembered():
    shared, work = Shared(), Work()
    leaving, staying = (asyncio.create_task(shared.get("key", work)) for _ in range(2))
    await work.began.wait()
    leaving.cancel()
    await asyncio.wait([leaving])
    work.may_end.set()
    assert (await staying, await shared.get("key", work), work.cleaned) == (1, 1, 0)
    shared.forget("key", 1)
    assert await shared.get("key", work) == 2
    shared.forget("key", 1)
    assert await shared.get("key", work) == 2


async def test_the_last_to_leave_waits_for_it_to_clean_up():
    shared, work = Shared(), Work()
    only = asyncio.create_task(shared.get("key", work))
    await work.began.wait()
    # Again and again, as an AnyIO scope does.
    while only.cancel():
        await asyncio.sleep(0)
    assert (only.cancelled(), work.cleaned) == (True, 1)


async def test_closing_waits_for_it_to_clean_up():
    shared, work = Shared(), Work()
    waiting = asyncio.create_task(shared.get("key", work))
    await work.began.wait()
    await shared.close()
    assert work.cleaned == 1
    with pytest.raises(asyncio.CancelledError):
        await waiting


async def test_a_failure_is_not_remembered():
    async def fail():
        raise KeyError

    shared, work = Shared(), Work()
    with pytest.raises(KeyError):
        await shared.get("key", fail)
    work.may_end.set()
    assert await shared.get("key", work) == 1
