"""The session that comes with a create or a fork, and mutations that wait."""

import asyncio

import pytest

from sandmesh.v1.permissions_pb2 import SESSION_KIND_SANDBOX
from sandmesh.v1.sandboxes_pb2 import ForkSandboxResponse, Sandbox
from sandmesh_common.errors import Reason
from sandmesh_controller import limits
from sandmesh_controller.api import waiting
from sandmesh_controller.db import signals
from sandmesh_controller.workers import orders
from tests.controller.world import metadata, refusal, until

WAIT = {"seconds": 60}


def result(operation, kind=Sandbox):
    assert operation.done
    return kind.FromString(operation.response.value)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """So that a slow machine takes no other path, and only a signal ends a wait."""
    monkeypatch.setattr(limits, "EARLY_TOKEN_SECONDS", limits.MINUTE)
    monkeypatch.setattr(limits, "OPTIONAL_TOKEN_SECONDS", limits.MINUTE)
    monkeypatch.setattr(signals, "BACKSTOP_SECONDS", limits.HOUR)


async def held_create(world, caller):
    """Begins a create that waits, and returns once its VM is starting and its token is signed."""
    world.worker.hold("StartSandbox")
    creating = asyncio.create_task(caller.CreateSandbox(sandbox={"alias": "box"}, wait=WAIT))
    await until(lambda: world.worker.running and world.tokens.minted)
    return creating


async def test_a_create_that_waits_has_its_order_and_token_made_ahead(world, api, monkeypatch):
    loads, load = [], orders.load_order
    monkeypatch.setattr(orders, "load_order", lambda *given: loads.append(given[0]) or load(*given))
    creating = await held_create(world, api)
    (ordering,) = loads
    assert ordering.changed

    monkeypatch.setattr(waiting, "show", None)
    world.worker.let_go("StartSandbox")
    assert result(await creating).session.token == "token-1"


async def test_a_slow_create_gets_a_fresh_token(world, api):
    creating = await held_create(world, api)
    await world.jump(limits.EARLY_TOKEN_SECONDS)
    world.worker.let_go("StartSandbox")
    assert result(await creating).session.token == "token-2"


async def test_a_session_that_labels_revoked_during_the_start_is_not_handed_out(world, api):
    creating = await held_create(world, world.caller(key="key_team", labels={"team": "a"}))
    await api.UpdateSandbox(sandbox_id="box", sandbox={"labels": {"team": "b"}})
    world.worker.let_go("StartSandbox")
    assert not result(await creating).HasField("session")


async def test_a_wait_ends_if_its_operation_ended_before_it_began_to_listen(
    world, api, monkeypatch
):
    db, write = world.controller.db, world.controller.db.write

    async def late_write(work, **options):
        monkeypatch.setattr(db, "write", write)
        written = await write(work, **options)
        await api.reaches("box", "paused")
        return written

    await api.create(alias="box")
    monkeypatch.setattr(db, "write", late_write)
    async with asyncio.timeout(30):
        assert (await api.PauseSandbox(sandbox_id="box", wait=WAIT)).done


async def test_a_create_that_waits_gives_a_ready_sandbox_with_its_session(world, api):
    box = result(await api.CreateSandbox(wait=WAIT))
    assert (box.ready, box.session.kind) == (True, SESSION_KIND_SANDBOX)
    (claims,) = world.tokens.minted
    assert (claims.session_id, claims.sandbox_id) == (box.session.id, box.id)
    assert claims.worker_address == "data-of-wrk_0"
    assert not (await api.GetSandbox(sandbox_id=box.id)).HasField("session")


async def test_a_wait_that_runs_out_gives_the_open_operation_and_a_repeat_may_wait_longer(
    api, worker
):
    worker.hold("StartSandbox")
    first = await api.CreateSandbox(request_id="r", wait={"nanos": 1000})
    assert not first.done
    again = asyncio.ensure_future(api.CreateSandbox(request_id="r", wait=WAIT))
    worker.let_go("StartSandbox")
    assert result(await again).id == metadata(first).sandbox_id
    assert (await refusal(api.CreateSandbox(wait={"seconds": 601}))).field == "wait"


async def test_each_child_of_a_fork_comes_with_its_own_session(api):
    forked = await api.ForkSandbox(sandbox_id=await api.create(), count=2, wait=WAIT)
    children = [each.sandbox for each in result(forked, ForkSandboxResponse).results]
    assert [child.session.sandbox_id for child in children] == [child.id for child in children]
    assert len({child.session.id for child in children}) == 2


async def test_only_the_creator_gets_the_session_and_only_with_the_exec_scope(world, api):
    created = await api.CreateSandbox(wait=WAIT)
    assert result(await api.GetOperation(name=created.name)).HasField("session")
    other = world.caller(key="key_b")
    assert not result(await other.GetOperation(name=created.name)).HasField("session")
    writer = world.caller(key="key_c", scopes="read write")
    assert not result(await writer.CreateSandbox(wait=WAIT)).HasField("session")


async def test_a_create_is_answered_while_the_token_service_is_down(world, api, monkeypatch):
    monkeypatch.setattr(limits, "OPTIONAL_TOKEN_SECONDS", 0.1)
    world.tokens.down = True
    box = result(await api.CreateSandbox(wait=WAIT))
    assert (box.ready, box.HasField("session")) == (True, False)


async def test_a_shared_session_is_one_for_each_credential_until_it_is_revoked(world, api):
    created = await api.CreateSandbox(wait=WAIT)
    box = result(created)

    async def opened(caller=api, shared=True):
        return (await caller.CreateSession(sandbox_id=box.id, sandbox=True, shared=shared)).id

    assert await opened() == box.session.id
    others = {await opened(shared=False), await opened(world.caller(key="key_b"))}
    assert len(others - {box.session.id}) == 2
    await api.DeleteSession(session_id=box.session.id)
    assert not result(await api.GetOperation(name=created.name)).HasField("session")
    assert await opened() not in {box.session.id, *others}
    error = await refusal(api.CreateSession(sandbox_id=box.id, files=True, shared=True))
    assert error.field == "shared"


async def test_a_change_of_labels_ends_the_sessions_that_it_puts_out_of_reach(world, api):
    team = world.caller(key="key_team", labels={"team": "a"})
    stage = world.caller(key="key_stage", labels={"stage": "dev"})
    box = result(await team.CreateSandbox(sandbox={"labels": {"stage": "dev"}}, wait=WAIT))
    files = await team.CreateSession(sandbox_id=box.id, files=True)
    # The limited key got a token of this one too.
    borrowed = await api.CreateSession(sandbox_id=box.id, port=80)
    await team.RenewSession(session_id=borrowed.id)
    for caller in (api, stage):
        await caller.CreateSession(sandbox_id=box.id, sandbox=True)

    await api.UpdateSandbox(sandbox_id=box.id, sandbox={"labels": {"team": "b", "stage": "dev"}})
    assert sorted(world.tokens.revoked) == sorted([box.session.id, files.id, borrowed.id])


async def test_the_sessions_of_a_deleted_sandbox_are_revoked_if_its_worker_is_lost(
    world, api, worker
):
    cut_off, plain = [result(await api.CreateSandbox(wait=WAIT)) for _ in range(2)]
    await api.do("delete", plain.id)
    worker.cut_off = True
    deleting = await api.DeleteSandbox(sandbox_id=cut_off.id)
    route = api.RouteSandbox(project_id="prj_a", sandbox_id=cut_off.id)
    assert (await refusal(route)).reason is Reason.NOT_FOUND

    await world.lose(worker)
    assert (await api.WaitOperation(name=deleting.name)).done
    await world.jump(limits.BACKSTOP_SECONDS)
    await until(lambda: world.tokens.revoked)
    assert world.tokens.revoked == [cut_off.session.id]


async def test_revoked_shared_sessions_are_bounded_and_make_way(world, api, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSIONS", 3)
    box = await api.create(lifecycle={"idle_action": "IDLE_ACTION_NONE"})
    shared = {"sandbox_id": box, "sandbox": True, "shared": True}
    for _ in range(3):
        await api.DeleteSession(session_id=(await api.CreateSession(**shared)).id)
    assert (await refusal(api.CreateSession(**shared))).reason is Reason.RATE_LIMITED
    await world.jump(world.settings.sandbox_session_seconds + 1)
    assert (await api.CreateSession(**shared)).token
