"""Sandboxes' reports and totals: the real controller, with fake workers that say what was done."""

import os

import pytest
import sqlalchemy as sa

from sandmesh.v1.processes_pb2 import Outcome
from sandmesh.v1.sandboxes_pb2 import STATE_DELETED, STATE_SUSPENDED
from sandmesh_common import stays
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_controller import limits
from sandmesh_controller.db import report_retention
from sandmesh_controller.db.report_models import ReportContent, SandboxReport
from sandmesh_controller.sandbox_reports import reading, storing
from tests.controller.world import World, refusal

EXITED = {"kind": "KIND_EXITED", "exit_code": 0}


def did(worker, box, *names, cpu=1.0, generation=1, **fields):
    commands = [{"id": name[:20], "argv": [name], "outcome": EXITED} for name in names]
    usage = {"cpu_seconds": cpu, "commands": len(names), "peak_memory_bytes": int(cpu)}
    worker.stays[box] = Stay(first_generation=generation, usage=usage, commands=commands, **fields)
    return worker.stays[box]


async def finished(world, *names, cpu=1.0, api=None, **sandbox):
    api = api or world.api
    box = await api.create(**sandbox)
    did(world.worker, box, *names, cpu=cpu)
    await api.do("delete", box)
    return box


async def summary(api, box):
    report = await api.GetSandboxReport(sandbox_id=box)
    return [each.argv[0] for each in report.commands], report.usage.cpu_seconds, [*report.gaps]


async def listed(api, **request):
    return [each.sandbox_id for each in (await api.ListSandboxReports(**request)).reports]


async def listed_gaps(api):
    return [[*each.gaps] for each in (await api.ListSandboxReports()).reports]


async def totals(api, **request):
    found = (await api.ListUsageTotals(**request)).totals
    return [(each.group, each.sandboxes, each.usage.cpu_seconds) for each in found]


def rows(world):
    counts = [
        sa.select(sa.func.count()).select_from(each) for each in (SandboxReport, ReportContent)
    ]
    return world.controller.db.read(lambda tx: [tx.sql.scalar(each) for each in counts])


@pytest.mark.parametrize("how", ["delete", "purge", "ttl", "idle"])
async def test_a_report_outlives_every_kind_of_delete(world, api, worker, how):
    timers = {
        "ttl": {"ttl": {"seconds": 5}},
        "idle": {"idle_timeout": {"seconds": 2}, "idle_action": "IDLE_ACTION_DELETE"},
    }
    box = await api.create(alias="job", labels={"a": "b"}, lifecycle=timers.get(how))
    did(
        worker,
        box,
        "make",
        network=[{"kind": "KIND_DNS", "host": "a.example", "reason": "no_rule"}],
    )
    worker.lost_answers["DeleteSandbox"] = 1
    if how == "delete":
        await api.do("delete", box)
    elif how == "purge":
        await api.result(api.PurgeSandboxes(labels={"a": "b"}))
    else:
        await world.jump(6)
        await world.report_until(lambda: not (worker.machines or worker.ended_stays))
    await world.restart()
    report = await api.GetSandboxReport(sandbox_id="job")
    assert (report.sandbox_id, report.state, report.labels) == (box, STATE_DELETED, {"a": "b"})
    assert report.network[0].suggested_rule == "a.example"
    assert await summary(api, box) == (["make"], 1, [])
    await world.report()
    assert worker.ended_stays == {}


async def test_stays_on_several_workers_are_joined_and_counted_once(world, api, worker):
    other = await world.add_worker(problem="not yet")
    worker.shared = other.shared = {}
    worker.store_id = other.store_id = "s3://shared"
    await world.report()
    box = await api.create()
    did(worker, box, "first", cpu=2).commands.add(id="long", argv=["long"])
    await api.do("suspend", box)
    await api.do("wake", box)
    worker.stays[box].usage.cpu_seconds = 3
    await api.do("suspend", box)
    other.problem = ""
    await world.lose(worker)
    assert (await api.GetSandboxReport(sandbox_id=box)).state == STATE_SUSPENDED
    assert await summary(api, box) == (["first", "long"], 3, [])

    await api.do("wake", box)
    stay = did(other, box, "second", cpu=4, generation=3)
    stay.commands.add(id="long", outcome=EXITED)
    stay.commands.add(id="inherited", outcome=EXITED)
    whole = (["first", "long", "second"], 7, [])
    assert (await summary(api, box), await totals(api)) == (whole, [("", 1, 7)])
    await api.do("delete", box)
    assert (await summary(api, box), await totals(api)) == (whole, [("", 1, 7)])
    report = await api.GetSandboxReport(sandbox_id=box)
    assert {each.outcome.kind for each in report.commands} == {Outcome.KIND_EXITED}


async def test_a_lost_worker_leaves_a_gap_that_closes_when_it_returns(world, api, worker):
    box = await api.create()
    did(worker, box, "early").commands.add(id="open", argv=["open"])
    await api.do("suspend", box)
    await api.do("wake", box)
    assert await listed_gaps(api) == [[]]
    did(worker, box, "early", "late", cpu=2)
    await world.lose(worker)
    assert await listed_gaps(api) == [[reading.UNANSWERED]]
    partial = (["early", "open"], 1, [reading.UNANSWERED])
    assert await summary(api, box) == partial
    await api.do("delete", box)
    assert await summary(api, box) == partial
    report = await api.GetSandboxReport(sandbox_id=box)
    assert report.commands[1].outcome.kind == Outcome.KIND_LOST

    liar = await world.add_worker(ended_stays={box: Stay(first_generation=9, gaps=["lie"])})
    await world.report_until(lambda: not liar.ended_stays)
    worker.cut_off = False
    await world.report_until(lambda: not (worker.machines or worker.ended_stays))
    assert await summary(api, box) == (["early", "open", "late"], 2, [])


async def test_a_restart_away_from_a_lost_worker_is_a_gap(world, api, worker):
    other = await world.add_worker(problem="not yet")
    worker.shared = other.shared = {}
    worker.store_id = other.store_id = "s3://shared"
    await world.report()
    box = await api.create()
    await api.do("suspend", box)
    await api.do("wake", box)
    other.problem = ""
    await world.lose(worker)
    await api.DeleteWorker(worker_id=worker.id)
    await api.do("restart", box)
    await api.do("delete", box)
    assert (await summary(api, box))[2] == [storing.MOVED]


async def test_a_report_that_cannot_be_stored_holds_up_no_delete(world, api, worker, monkeypatch):
    def refuse(*arguments):
        raise ServiceError(Reason.DISK_FULL, "full")

    with monkeypatch.context() as patched:
        patched.setattr(storing, "_store", refuse)
        box = await finished(world, "make")
        assert await summary(api, box) == ([], 0, [reading.UNANSWERED])
    await world.report_until(lambda: not worker.ended_stays)
    assert await summary(api, box) == (["make"], 1, [])


async def test_an_older_worker_gives_what_it_has(world, api, worker):
    worker.protocol = 3
    await world.report()
    box = await api.create()
    await world.jump(1)
    await api.run(box)
    assert await listed_gaps(api) == [[stays.EARLIER_RELEASE]]
    assert await summary(api, box) == (["true"], 0, [stays.EARLIER_RELEASE])
    await api.do("delete", box)
    assert await summary(api, box) == (["true"], 0, [stays.EARLIER_RELEASE])


async def test_a_report_is_bounded_whatever_its_worker_sends(world, api, worker):
    box = await api.create()
    network = [{"sequence": n, "time": {"seconds": n}, "allowed": n > 3} for n in range(1, 2001)]
    names = map(str, range(stays.MAX_COMMANDS + 9))
    did(worker, box, *names, network=network, network_entries=2500).usage.cpu_seconds = float("nan")
    await api.do("delete", box)
    report = await api.GetSandboxReport(sandbox_id=box)
    assert (report.commands[0].argv, report.commands_dropped) == (["9"], 9)
    assert [each.sequence for each in report.network] == [1, 2, 3, *range(1501, 2001)]
    assert (report.network_dropped, report.usage.cpu_seconds) == (1997, 0)


async def test_lists_and_totals_cover_live_and_deleted_sandboxes(world, api, worker):
    red = await finished(world, cpu=1, labels={"team": "red"})
    blue = await api.create(labels={"team": "blue"})
    did(worker, blue, cpu=2)
    plain = await finished(world, cpu=4)
    await finished(world, cpu=8, api=world.caller(project="prj_b"), labels={"team": "red"})
    assert await totals(api) == [("", 3, 7)]
    assert await totals(api, label=["team=none"]) == [("", 0, 0)]
    assert await totals(api, group_by="team") == [("", 1, 4), ("blue", 1, 2), ("red", 1, 1)]
    token = (await api.ListUsageTotals(group_by="team", page_size=1)).next_page_token
    assert await totals(api, group_by="team", page_token=token) == [("blue", 1, 2), ("red", 1, 1)]
    projects = (await api.ListProjectUsageTotals()).totals
    assert [(each.group, each.usage.peak_memory_bytes) for each in projects] == [
        ("prj_a", 4),
        ("prj_b", 8),
    ]
    assert await listed(api, label=["team"]) == [red, blue]
    assert await listed(api, deleted_only=True) == [red, plain]
    token = (await api.ListSandboxReports(page_size=2)).next_page_token
    assert await listed(api, page_token=token) == [plain]
    assert (await refusal(listed(api, page_token=token, newest_first=True))).field == "page_token"
    newest = await api.ListSandboxReports(page_size=1, newest_first=True)
    assert newest.reports[0].sandbox_id == plain
    assert await listed(api, page_token=newest.next_page_token, newest_first=True) == [blue, red]
    assert (await refusal(api.ListUsageTotals(group_by='a"b'))).field == "group_by"


async def test_usage_in_a_workers_report_outlasts_that_worker(world, api, worker):
    box = await api.create()
    report = worker.make_report()
    report.stays.add(sandbox_id=box, first_generation=1, usage={"cpu_seconds": 5}, gaps=["a"])
    await api.Report(report)
    report.worker_id, report.stays[0].usage.cpu_seconds = "wrk_other", 99
    report.ClearField("observations")
    await api.Report(report)
    await world.lose(worker)
    assert await totals(api) == [("", 1, 5)]
    assert await listed_gaps(api) == [["a", reading.UNANSWERED]]


@pytest.mark.parametrize("stranger", [{"project": "prj_b"}, {"labels": {"team": "blue"}}])
async def test_a_deleted_sandboxs_report_is_as_private_as_the_sandbox(world, api, stranger):
    box, other = (
        await finished(world, alias="job", labels={"team": "red"}),
        world.caller(**stranger),
    )
    for call in (other.GetSandboxReport, other.DeleteSandboxReport):
        for name in (box, "job"):
            assert (await refusal(call(sandbox_id=name))).reason is Reason.NOT_FOUND
    assert (await listed(other), await totals(other)) == ([], [("", 0, 0)])
    assert (await other.PurgeSandboxReports(older_than={})).purged == 0
    assert await listed(world.caller(labels={"team": "red"})) == [box]


async def test_reports_go_when_purged_and_when_they_expire(world, api):
    await finished(world, "old")
    await world.jump(limits.DAY)
    one, last = await finished(world, "a"), await finished(world, "b")
    await finished(world, "c", labels={"a": "b"})
    live = await api.create(labels={"a": "b"}, lifecycle={"idle_action": "IDLE_ACTION_NONE"})
    assert (await refusal(api.PurgeSandboxReports())).reason is Reason.INVALID_FIELD
    assert (await refusal(api.DeleteSandboxReport(sandbox_id=live))).reason is Reason.IN_USE
    assert (await api.PurgeSandboxReports(older_than={"seconds": 3600})).purged == 1
    assert (await api.PurgeSandboxReports(labels={"a": "b"})).purged == 1
    await api.DeleteSandboxReport(sandbox_id=one)
    await world.jump(7 * limits.DAY - 60)
    assert await listed(api) == [last, live]
    await world.jump(120)
    assert (await listed(api), await totals(api)) == ([live], [("", 1, 0)])
    await world.jump(limits.PRUNE_INTERVAL_SECONDS)
    assert await rows(world) == [1, 0]


async def test_a_retention_of_zero_keeps_nothing(tmp_path):
    async with World(tmp_path, report_retention_days=0) as world:
        box = await world.api.create()
        did(world.worker, box, "make")
        await world.api.do("suspend", box)
        assert await summary(world.api, box) == (["make"], 1, [])
        await world.api.do("delete", box)
        await world.report()
        assert (await rows(world), world.worker.ended_stays) == ([0, 0], {})


async def test_at_the_projects_limit_commands_make_room_first_and_usage_last(tmp_path):
    async with World(tmp_path, project_database_mib=1) as world:
        api, evicted = world.api, [report_retention.EVICTED]
        small = await finished(world, "make", cpu=100, labels={"team": "a"})
        for _ in range(6):
            await finished(world, os.urandom(250_000).hex())
        assert await totals(api, group_by="team") == [("", 6, 6), ("a", 1, 100)]
        assert await summary(api, small) == ([], 100, evicted)
        assert await listed_gaps(api) == [evicted] * 4 + [[]] * 3
        for _ in range(4):
            await api.create(env={f"V{n}": "x" * 1000 for n in range(60)})
        assert (await listed_gaps(api))[:7] == [evicted] * 5 + [[]] * 2

        await world.controller.db.write(
            lambda tx: report_retention.evict(tx, "prj_a", 1 << 20), lock_key="prj_a"
        )
        assert await listed(api, deleted_only=True) == []
