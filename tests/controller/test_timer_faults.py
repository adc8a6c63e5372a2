"""The timers, on their own schedule, while one part of their work hangs or fails."""

import pytest

from sandmesh_common.errors import Reason
from sandmesh_controller import limits
from sandmesh_controller.resources.views import timestamp
from sandmesh_controller.sandboxes import transitions
from sandmesh_controller.scheduling import drains
from tests.controller.world import refusal, until


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(limits, "TICK_SECONDS", 0.01)


async def expiring(world, seconds):
    return await world.api.create(lifecycle={"expire_time": timestamp(world.clock() + seconds)})


async def owe_a_revocation(world, box):
    session = await world.api.CreateSession(sandbox_id=box, files=True)
    world.tokens.down = True
    await refusal(world.api.DeleteSession(session_id=session.id))
    return session.id


async def test_timers_fire_while_the_token_service_hangs(world, api, worker, monkeypatch):
    # Also how long a revocation waits for its answer.
    monkeypatch.setattr(limits, "BACKSTOP_SECONDS", limits.HOUR)
    await world.restart()
    box, expires = await api.create(), await expiring(world, 2 * limits.HOUR)
    session_id = await owe_a_revocation(world, box)
    world.tokens.answering.clear()
    world.tokens.down, calls = False, world.tokens.calls
    world.skew += limits.HOUR
    await until(lambda: world.tokens.calls > calls)

    world.skew += limits.HOUR
    await until(lambda: expires in worker.deleted)

    worker.hold("PauseSandbox")
    pause = await api.PauseSandbox(sandbox_id=box)
    world.skew += world.settings.operation_timeout_seconds
    assert (await refusal(api.result(pause))).reason is Reason.DEADLINE_EXCEEDED

    async def fails_as_time_passes():
        world.skew += 1
        return await api.state(box) == "failed"

    worker.cut_off = True
    await until(fails_as_time_passes)

    assert not world.tokens.revoked
    world.tokens.answering.set()
    await until(lambda: session_id in world.tokens.revoked)


async def test_a_job_that_always_fails_starves_no_other(world, api, monkeypatch):
    monkeypatch.setattr(drains, "any_open", lambda tx: 1 / 0)
    session_id = await owe_a_revocation(world, await api.create())

    world.tokens.down = False
    world.skew += limits.BACKSTOP_SECONDS

    await until(lambda: session_id in world.tokens.revoked)


async def test_a_sandbox_whose_timer_fails_holds_up_no_other_and_is_tried_again(
    world, worker, monkeypatch
):
    monkeypatch.setattr(limits, "TIMER_BATCH", 2)
    *broken, sound = [await expiring(world, seconds) for seconds in (100, 101, 102, 103)]
    delete = transitions.delete

    def faulty_delete(tx, sandbox, origin):
        assert sandbox.id not in broken
        return delete(tx, sandbox, origin)

    with monkeypatch.context() as patch:
        patch.setattr(transitions, "delete", faulty_delete)
        world.skew += 200
        await until(lambda: worker.deleted)
        assert worker.deleted == {sound}

    world.skew += limits.BACKSTOP_SECONDS
    await until(lambda: worker.deleted == {sound, *broken})
