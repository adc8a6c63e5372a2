import asyncio

import pytest

from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh.v1.permissions_pb2 import SESSION_KIND_FILES, SESSION_KIND_PORT
from sandmesh.v1.sandboxes_pb2 import STATE_SUSPENDED
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from tests.controller.world import metadata, refusal, until


async def test_a_process_starts_with_a_session_on_the_data_plane(world, api, worker):
    box = await api.create(alias="dev")
    process = {"argv": ["ls"], "env": {"A": "1"}, "terminal": {}, "pid": 7, "id": "mine"}
    created = await api.CreateProcess(sandbox_id="dev", process=process)
    (started,) = worker.started_processes
    assert (started.id, started.sandbox_id, started.pid) == (created.process.id, box, 0)
    assert (dict(started.env), started.HasField("terminal")) == ({"A": "1"}, True)
    session = created.session
    assert session.url == f"{world.settings.data_plane_url}/v1/sessions/{session.id}"
    claims = world.tokens.minted[-1]
    assert (claims.session_id, claims.process_id) == (session.id, started.id)
    assert (claims.sandbox_id, claims.project_id, claims.credential_id) == (box, "prj_a", "key_a")

    assert await api.GetProcess(sandbox_id="dev", process_id=started.id) == created.process
    assert list((await api.ListProcesses(sandbox_id="dev")).processes) == [created.process]
    route = await api.RouteSandbox(project_id="prj_a", sandbox_id=box)
    assert route.data_address == "data-of-wrk_0"


async def test_a_repeated_request_runs_once_and_wakes_nothing(world, api, worker):
    box = await api.create()
    worker.lost_answers["StartProcess"] = 1
    answers = list(await asyncio.gather(*(api.run(box, request_id="r") for _ in range(3))))
    await api.do("suspend", box)
    await world.restart()
    answers.append(await api.run(box, request_id="r"))
    assert len({(answer.process.id, answer.session.id) for answer in answers}) == 1
    assert len(worker.started_processes) == 1
    assert await api.state(box) == "suspended"


async def test_a_process_waits_for_a_sandbox_that_is_starting(world, api, worker):
    worker.hold("StartSandbox")
    box = metadata(await api.CreateSandbox()).sandbox_id
    running = asyncio.create_task(api.run(box))
    await until(lambda: world.controller.db.signals.count(box))
    worker.let_go("StartSandbox")
    assert (await running).process.sandbox_id == box
    assert worker.calls["StartProcess"] == 1


@pytest.mark.parametrize("verb", ["pause", "suspend"])
async def test_many_uses_wake_a_sandbox_once(api, worker, verb):
    box = await api.create()
    await api.do(verb, box)
    attach = api.RouteSandbox(project_id="prj_a", sandbox_id=box, wake=True)
    await asyncio.gather(attach, *(api.run(box) for _ in range(4)))
    operations = (await api.ListOperations(sandbox_id=box)).operations
    assert [metadata(operation).verb for operation in operations] == ["create", verb, "wake"]
    assert len(worker.started_processes) == 4


async def test_a_use_during_a_suspend_waits_and_then_wakes(world, api, worker):
    box = await api.create()
    worker.hold("SuspendSandbox")
    suspend = await api.SuspendSandbox(sandbox_id=box)
    using = asyncio.ensure_future(api.RouteSandbox(project_id="prj_a", sandbox_id=box, wake=True))
    await until(lambda: world.controller.db.signals.count(box))
    worker.let_go("SuspendSandbox")
    await asyncio.gather(using, api.result(suspend))
    assert worker.boots == [(box, 1), (box, 2)]


async def test_a_suspend_that_overtakes_a_start_only_delays_it(api, worker):
    box = await api.create()
    worker.hold("StartProcess")
    running = asyncio.create_task(api.run(box))
    await until(lambda: worker.calls["StartProcess"])
    await api.do("suspend", box)
    worker.let_go("StartProcess")
    await running
    assert len(worker.started_processes) == 1


async def test_without_wake_on_use_the_error_says_what_would_help(api):
    box = await api.create(lifecycle={"wake_on_use": False})
    await api.do("suspend", box)
    for call in (api.run(box), api.RouteSandbox(project_id="prj_a", sandbox_id=box, wake=True)):
        error = await refusal(call)
        assert error.reason is Reason.WRONG_STATE
        assert "is suspended; wake it first" in error.message
        assert "wake_on_use" in error.message
    assert (await api.RouteSandbox(project_id="prj_a", sandbox_id=box)).data_address


async def test_a_use_gets_the_reason_of_its_failed_wake(api, worker):
    box = await api.create()
    await api.do("suspend", box)
    worker.start_failures = [(ServiceError(Reason.SNAPSHOT_INCOMPATIBLE, "another CPU"), False)]
    assert (await refusal(api.run(box))).message.startswith("another CPU; restart")
    assert worker.calls["StartSandbox"] == 2


async def test_the_workers_refusal_of_a_process_reaches_the_caller_whole(api, worker):
    box = await api.create()
    missing = ServiceError(Reason.PROCESS_NOT_STARTED, "nope: not found", field="process.argv")
    worker.refusals["StartProcess"] = [missing]
    assert (await refusal(api.run(box))).to_status() == missing.to_status()


async def test_no_process_starts_while_no_token_can_be_given(world, api, worker, monkeypatch):
    monkeypatch.setattr("sandmesh_controller.clients.RESTART_SECONDS", 0.05)
    box = await api.create()
    world.tokens.down = True
    assert (await refusal(api.run(box))).retry_after
    assert not worker.started_processes


async def test_sessions_are_opened_renewed_and_revoked(world, api):
    box = await api.create()
    created = await api.run(box, request_id="r")
    first = created.session
    await api.do("suspend", box)
    second = await api.CreateSession(sandbox_id=box, process_id=created.process.id)
    renewed = await api.RenewSession(session_id=first.id)
    assert first.id == renewed.id != second.id
    assert renewed.token != first.token

    await api.DeleteSession(session_id=first.id)
    assert world.tokens.revoked == [first.id]
    for call in (
        api.RenewSession(session_id=first.id),
        api.run(box, request_id="r"),
        api.CreateSession(sandbox_id=box, process_id="prc_" + "0" * 26),
    ):
        assert (await refusal(call)).reason is Reason.NOT_FOUND
    await api.do("delete", box)
    assert (await refusal(api.RenewSession(session_id=second.id))).reason is Reason.NOT_FOUND


async def test_a_session_on_files_or_a_port_keeps_its_target_and_wakes_nothing(api):
    box = await api.create()
    await api.do("suspend", box)
    files = await api.CreateSession(sandbox_id=box, files=True)
    port = await api.RenewSession(session_id=(await api.CreateSession(sandbox_id=box, port=80)).id)
    assert (files.kind, files.port) == (SESSION_KIND_FILES, 0)
    assert (port.kind, port.port) == (SESSION_KIND_PORT, 80)
    assert (await api.GetSandbox(sandbox_id=box)).state == STATE_SUSPENDED
    for target, field in [({"port": 0}, "port"), ({"port": 65536}, "port"), ({}, "process_id")]:
        assert (await refusal(api.CreateSession(sandbox_id=box, **target))).field == field


async def test_a_revocation_is_finished_once_the_token_service_is_back(world, api):
    session = (await api.run(await api.create())).session
    world.tokens.down = True
    assert (await refusal(api.DeleteSession(session_id=session.id))).reason is Reason.UNAVAILABLE
    world.tokens.down = False
    await world.jump(limits.BACKSTOP_SECONDS)
    await until(lambda: session.id in world.tokens.revoked)


async def test_usage_and_the_egress_log_come_from_the_worker(api, worker):
    box = await api.create()
    assert (await api.GetUsage(sandbox_id=box)).memory_bytes == 42
    worker.egress_log = [EgressLogEntry(sequence=number) for number in range(1, 6)]
    first = await api.ListEgressLog(sandbox_id=box, page_size=2, after_sequence=1)
    second = await api.ListEgressLog(sandbox_id=box, page_size=2, page_token=first.next_page_token)
    assert [entry.sequence for entry in (*first.entries, *second.entries)] == [2, 3, 4, 5]
    assert (second.next_page_token, second.dropped) == ("", 7)


async def test_sessions_whose_tokens_have_expired_make_way_for_new_ones(world, api, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SESSIONS", 4)
    monkeypatch.setattr(limits, "SESSIONS_FORGOTTEN_AT_ONCE", 1)
    box, other = await api.create(), await api.create()
    renewed, oldest, later = [(await api.run(box)).session.id for _ in range(3)]
    error = await refusal(api.CreateSession(sandbox_id=box, files=True))
    assert (error.reason, bool(error.retry_after)) == (Reason.RATE_LIMITED, True)
    await api.run(other)

    await world.jump(world.settings.attachment_token_seconds + 1)
    await api.RenewSession(session_id=renewed)
    await api.run(box)
    assert (await refusal(api.RenewSession(session_id=oldest))).reason is Reason.NOT_FOUND
    for kept in (renewed, later):
        await api.RenewSession(session_id=kept)


async def test_a_repeat_does_not_run_again_what_the_worker_has_lost(api, worker):
    box = await api.create()
    first = await api.run(box, request_id="r")
    worker.machines[box].processes.clear()
    error = await refusal(api.run(box, request_id="r"))
    assert (error.reason, error.field) == (Reason.NOT_FOUND, "request_id")
    assert first.process.id in error.message
    assert len(worker.started_processes) == 1
