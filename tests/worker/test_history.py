"""What a worker records of a sandbox's stay, and the denials in outcomes, over a fake driver."""

import asyncio
import errno
import shutil
import time

import pytest

from sandmesh.v1.processes_pb2 import Outcome, Process
from sandmesh_common import stays
from sandmesh_common.ids import as_dns_label, new_id
from sandmesh_common.internal.v1 import egress_pb2, worker_pb2
from sandmesh_common.internal.v1.stays_pb2 import JournalEntry
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.intake import Intake
from sandmesh_worker.history import journal, meter, paths
from sandmesh_worker.network.slots import Slot
from sandmesh_worker.vm import machine
from tests.worker.fake_host import FakeAgentClient, FakeHost, unreachable

EXITED = Outcome(kind=Outcome.KIND_EXITED, exit_code=3)


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    (home := tmp_path / "home").mkdir()
    host = FakeHost(home)
    await host.start_worker()
    config = egress_pb2.EgressConfig(revision=1, credentials=[{"value": "attached-secret"}])
    await host.do("Start", env={"KEY": "sandbox-value", "DEBUG": "1"}, egress=config)
    yield host
    await host.stop_worker()


async def stay_of(host):
    return await host.api.GetStay(worker_pb2.GetStayRequest(sandbox_id=host.id), None)


def end(host, process):
    record = host.sandbox.processes.find(process.id)
    record.update(record.ending(EXITED))


async def outcome_of(host, process):
    return [event async for event in host.sandbox.processes.read_output(process.id)][-1].outcome


def deny(host, count=1, **fields):
    entry = {"kind": "KIND_DNS", "host": "a.example", "reason": "no_rule", "sequence": 9} | fields
    times = ({"seconds": int(time.time()) + 1, "nanos": n} for n in range(count))
    entries = [entry | {"time": each} for each in times]
    host.faults.answers["ReadEgressLog"] = egress_pb2.ReadEgressLogResponse(entries=entries)


def summary(stay):
    return [(*each.argv, each.outcome.kind) for each in stay.commands]


async def test_commands_outlive_their_records_a_suspend_a_restart_and_the_worker(host, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEPT_PROCESSES", 2)
    for name in "abc":
        end(host, await host.start_process(argv=[name]))
        await asyncio.sleep(0.01)
    across = await host.start_process(argv=["across"])
    await host.do("Start", snapshot_id=await host.suspend())
    await host.kill_worker()
    end(host, across)
    await host.start_process(argv=["cut"])
    await host.do("Start", restart={})
    stay = await stay_of(host)
    exited = [(name, Outcome.KIND_EXITED) for name in ("a", "b", "c", "across")]
    assert summary(stay) == [*exited, ("cut", Outcome.KIND_LOST)]
    assert (stay.usage.commands, stay.gaps) == (5, [])


async def test_a_rollback_takes_back_neither_commands_nor_usage(host):
    redone = await host.start_process(argv=["redone"])
    snapshot_id = (await host.do("Snapshot", snapshot_id=new_id("snp"))).id
    await host.start_process(argv=["undone"])
    end(host, redone)
    host.vm.cpu = 5
    await host.do("Rollback", snapshot_id=snapshot_id)
    await host.sandbox.retired()
    assert [record.id for record in host.sandbox.processes.running()] == [redone.id]
    host.vm.cpu = 2
    stay = (await host.delete()).stay
    assert summary(stay) == [("redone", Outcome.KIND_EXITED), ("undone", Outcome.KIND_LOST)]
    assert (stay.usage.cpu_seconds, stay.usage.commands, stay.gaps) == (7, 2, [])


async def test_neither_inherited_nor_internal_nor_unstarted_commands_are_recorded(host):
    inherited = await host.start_process(argv=["parent"])
    snapshot_id, host.id, host.generation = await host.suspend(), new_id("sbx"), 0
    await host.do("Start", snapshot_id=snapshot_id)
    end(host, inherited)
    async with host.sandbox.calling() as agent:
        await agent.start_process(Process(id=new_id("prc"), argv=["internal"]))
    never = host.sandbox.processes.find((await host.start_process()).id)
    never.process.pid = 0
    host.sandbox.processes.discard(never)
    stay = await stay_of(host)
    assert ([each.argv for each in stay.commands if each.argv], stay.usage.commands) == ([], 0)


@pytest.mark.parametrize("killed_at", [None, "release", "ReadEgressLog", "Forget"])
async def test_a_delete_gives_the_whole_stay_wherever_the_worker_dies(host, killed_at):
    await host.start_process(argv=["running"])
    host.vm.cpu, replacements = 5, []
    deny(host, path="/sandbox-value/x")

    def kill(call):
        if call == killed_at and not replacements:
            replacements.append(host.kill_worker())

    host.faults.before_each = kill
    await host.delete()
    for replacement in replacements:
        await replacement
    assert len(replacements) == bool(killed_at)
    stay = (await host.delete()).stay
    assert summary(stay) == [("running", Outcome.KIND_LOST)]
    # At that point the sandbox's environment has gone with its folder.
    path, gaps = ("", [paths.DROPPED]) if killed_at == "ReadEgressLog" else ("/***/x", [])
    assert (stay.usage.cpu_seconds, stay.gaps) == (5, gaps)
    assert [entry.path for entry in stay.network] == [path]

    host.registry.drop_stays([host.id])
    assert not (await host.delete()).HasField("stay")
    assert list((host.home / "journals").iterdir()) == []


async def test_a_full_disk_loses_nothing_and_fails_nothing(host, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(journal, "write_at", refuse)
    end(host, await host.start_process())
    assert summary((await host.delete()).stay) == [("sleep", Outcome.KIND_EXITED)]


async def test_usage_is_summed_once_and_only_while_it_runs(host, monkeypatch):
    class Clock:
        now = time.time() + 1000
        time = classmethod(lambda cls: cls.now)

    async def spend(seconds, cpu=0):
        Clock.now += seconds
        if cpu:
            host.vm.cpu += cpu
        return (await stay_of(host)).usage

    monkeypatch.setattr(meter, "time", Clock)
    host.vm.memory = 100
    before = await spend(0)
    await spend(10, cpu=2)
    await host.do("Pause")
    await spend(20)
    await host.do("Resume")
    await spend(1, cpu=1)
    await host.kill_worker()
    await host.sandbox.orders.drained()
    await spend(4, cpu=1)
    snapshot_id = await host.suspend()
    await spend(500)
    # As a VM from the pool has.
    monkeypatch.setattr("tests.worker.fake_host.FakeVm.cpu", 70)
    await host.do("Start", snapshot_id=snapshot_id)
    await spend(2, cpu=3)
    await host.do("Start", restart={})
    after = await spend(3, cpu=1)
    assert after.running_seconds - before.running_seconds == pytest.approx(20)
    assert after.memory_byte_seconds - before.memory_byte_seconds == pytest.approx(35 * 100)
    assert before.memory_byte_seconds > 0
    assert (after.cpu_seconds, after.peak_memory_bytes) == (8, 100)


async def test_a_sandbox_without_a_journal_gets_its_programs_and_says_what_it_lacks(host):
    await host.start_process(argv=["login", "unknown-secret"], id=new_id("prc", 2**47))
    await host.start_process(argv=["inherited"], id=new_id("prc", 1))
    host.vm.cpu = 100
    deny(host, path="/unknown-secret")
    await host.stop_worker()
    shutil.rmtree(host.home / "journals")
    await host.start_worker()
    stay = await stay_of(host)
    assert [(each.argv, each.argv_truncated) for each in stay.commands] == [(["login"], True)]
    assert (stay.usage.cpu_seconds, stay.network[0].path) == (100, "")
    assert stay.gaps == [stays.EARLIER_RELEASE, paths.DROPPED]


async def test_values_are_masked_on_disk_also_by_a_worker_that_was_never_told_them(host):
    argv = ["sh", "-c", "x sandbox-value 1 attached-secret own-value"]
    await host.start_process(argv=argv, env={"A": "own-value", "B": "x"})
    await host.replace_worker()
    host.faults.errors["ListSecretValues"].append(unreachable())
    await host.start_process(argv=argv)
    told = egress_pb2.ListSecretValuesResponse(values=["attached-secret"])
    host.faults.answers["ListSecretValues"] = told
    await host.start_process(argv=argv, env={"A": "own-value"})
    masked = ["sh", "-c", "x *** 1 *** ***"]
    assert [each.argv for each in (await stay_of(host)).commands] == [masked, ["sh"], masked]
    stored = (host.home / "journals" / host.id).read_bytes()
    assert b"-value" not in stored
    assert b"-secret" not in stored


@pytest.mark.parametrize(
    "given", [{"env": {"T": "bot-12345"}}, {"argv": ["export TOKEN=bot-12345"]}]
)
async def test_a_value_is_masked_in_paths_after_a_wake_and_many_other_values(host, given):
    end(host, await host.start_process(**given))
    await host.start_process(env={f"V{n}": f"other-{n}" for n in range(200)})
    await host.do("Start", snapshot_id=await host.suspend())
    deny(host, path="/bot-12345/send")
    stay = (await host.delete()).stay
    assert (stay.network[0].path, stay.gaps) == ("/***/send", [])


@pytest.mark.parametrize("how", ["new worker", "fork", "rollback", "no room"])
async def test_paths_are_dropped_from_when_they_may_hold_an_unknown_value(host, how, monkeypatch):
    if how == "no room":
        monkeypatch.setattr("sandmesh_worker.limits.MAX_PATH_VALUES", 0)
    await host.start_process(env={"T": "bot-12345"})
    if how == "new worker":
        await host.replace_worker()
    elif how != "no room":
        snapshot_id, host.id, host.generation = await host.suspend(), new_id("sbx"), 0
        if how == "rollback":
            await host.do("Start")
        await host.do("Start" if how == "fork" else "Rollback", snapshot_id=snapshot_id)
    deny(host, 2, path="/bot-12345/send")
    earlier = host.faults.answers["ReadEgressLog"].entries[0]
    earlier.path, earlier.time.seconds = "/earlier", 1
    stay = (await host.delete()).stay
    assert ([each.path for each in stay.network], stay.gaps) == (["/earlier", ""], [paths.DROPPED])
    assert b"bot-12345" not in (host.home / "journals" / host.id).read_bytes()


async def test_the_variables_that_e2b_commands_get_hide_nothing(host):
    name = as_dns_label(host.id)
    env = {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": name}
    await host.start_process(argv=["true", name], env=env)
    await host.replace_worker()
    deny(host, path=f"/true/{name}")
    stay = (await host.delete()).stay
    assert stay.commands[0].argv == ["true", name]
    assert stay.network[0].path == f"/true/{name}"


async def test_an_outcome_keeps_no_text_that_may_be_the_guests(host):
    cell = await host.start_process(context="python")
    ended = wire.Ended(process_id=cell.id, exit_code=1, state_lost=True, message="stderr")
    Intake(host.sandbox.processes).accept(ended)
    await host.start_process()
    host.sandbox.processes.lose_running("its console said: panic")
    outcomes = [each.outcome for each in (await stay_of(host)).commands]
    assert [(each.kind, each.state_lost, each.message) for each in outcomes] == [
        (Outcome.KIND_EXITED, True, ""),
        (Outcome.KIND_LOST, False, ""),
    ]


async def test_readers_share_a_read_that_lets_other_work_run_and_parses_no_file(host, monkeypatch):
    calls, turns = [], 0
    host.faults.before_each = calls.append
    monkeypatch.delattr(journal, "_entries")
    deny(host, 100, path="/a")
    readers = asyncio.gather(*(stay_of(host) for _ in range(10)))
    await host.start_process(argv=["meanwhile"])
    later = asyncio.ensure_future(stay_of(host))
    while not readers.done():
        turns += 1
        await asyncio.sleep(0)
    assert (await later).commands[0].argv == ["meanwhile"]
    assert calls.count("ReadEgressLog") == 2
    assert turns > 100


def test_a_journal_stays_bounded_and_says_when_its_end_is_torn(tmp_path):
    kept = journal.Journal(path := tmp_path / "journal")
    for number in range(1500):
        command = {"id": str(number), "argv": ["x" * 4000]}
        kept.append(JournalEntry(change={"commands": [command], "usage": {"commands": number}}))
    assert path.stat().st_size <= 2 * stays.MAX_COMMANDS_BYTES
    path.write_bytes(path.read_bytes()[:-5])
    journal.Journal(path).load()
    stay = journal.Journal(path).load().change
    assert (stay.commands[-1].id, stay.usage.commands, len(stay.gaps)) == ("1498", 1498, 1)
    assert 250 < len(stay.commands) < 270


async def test_the_egress_service_is_asked_only_if_the_guest_sent_a_packet(host, monkeypatch):
    packets, calls = 0, []
    monkeypatch.setattr(Slot, "sent_packets", lambda slot: packets)
    host.faults.before_each = calls.append
    deny(host)
    end(host, quiet := await host.start_process())
    assert ((await outcome_of(host, quiet)).denials, calls) == ([], [])

    process = await host.start_process()
    packets += 1
    end(host, process)
    outcome = await outcome_of(host, process)
    (denial,) = outcome.denials
    assert (denial.suggested_rule, denial.sequence) == ("a.example", 0)
    assert denial.explanation == "the network policy denied a.example: no rule allows it"
    assert (outcome.exit_code, outcome.denials_incomplete) == (3, False)
    await host.replace_worker()
    assert await outcome_of(host, process) == outcome


async def test_an_outcome_says_when_it_lacks_denials(host):
    async def run():
        end(host, process := await host.start_process())
        outcome = await outcome_of(host, process)
        return len(outcome.denials), outcome.denials_incomplete

    deny(host, 30)
    assert await run() == (20, True)
    deny(host)
    host.faults.errors["ReadEgressLog"].append(unreachable())
    # The second does not wait for a service that has just hung.
    assert [await run(), await run()] == [(0, True), (0, True)]
    await host.worker.launcher.network.audit()
    assert await run() == (1, False)
