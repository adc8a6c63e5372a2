"""The output logs and outcomes that a worker keeps."""

import asyncio
import tempfile
from contextlib import aclosing
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh.v1.processes_pb2 import STREAM_STDERR, STREAM_STDOUT, Outcome, Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.guest import Processes, limits
from sandmesh_worker.guest.record import key_of_id
from tests.guest.commands import collect, command
from tests.guest.copies import copy_logs


@pytest.fixture
def processes(tmp_path):
    return Processes(tmp_path, "sbx_a")


def begin(processes, *writes: bytes, **fields):
    process = command(["true"], **fields)
    record = processes.add(process, key_of_id(process.id))
    record.update(Process(pid=2))
    for data in writes:
        processes.append(record, STREAM_STDOUT, data)
    return record


def finish(record):
    record.update(record.ending(Outcome(kind=Outcome.KIND_EXITED, exit_code=0)))
    return record


def reason_of(call, *arguments) -> Reason:
    with pytest.raises(ServiceError) as caught:
        call(*arguments)
    return caught.value.reason


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.tuples(st.booleans(), st.binary(min_size=1, max_size=30))), st.integers(0, 300))
def test_any_offset_reads_the_rest_of_both_streams(writes, offset):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "SEGMENT_BYTES", 50)
        processes = Processes(Path(folder), "sbx_a")
        record = begin(processes)
        for stderr, data in writes:
            processes.append(record, STREAM_STDERR if stderr else STREAM_STDOUT, data)
        finish(record)
        offset = min(offset, record.log.size)
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            result = runner.run(collect(Processes(Path(folder), "sbx_a"), record.id, offset))
    rest = [(stderr, byte) for stderr, data in writes for byte in data][offset:]
    assert result.stdout == bytes(byte for stderr, byte in rest if not stderr)
    assert result.stderr == bytes(byte for stderr, byte in rest if stderr)


async def test_half_an_entry_from_a_crash_is_dropped(processes, tmp_path):
    record = begin(processes, b"whole", b"torn")
    path = record.log.segments[0].path
    path.write_bytes(path.read_bytes()[:-2])
    again = Processes(tmp_path, "sbx_a")
    assert again.get(record.id).output_size == 5
    again.append(again.require(record.id), STREAM_STDOUT, b"!")
    again.lose_running("the VM ended")
    result = await collect(Processes(tmp_path, "sbx_a"), record.id)
    assert (result.stdout, result.outcome.message) == (b"whole!", "the VM ended")


def test_a_newer_format_is_refused_and_an_empty_file_is_not(processes, tmp_path):
    record = begin(processes, b"output")
    record.path.write_bytes(b"sandmesh-process 3\n")
    assert reason_of(Processes, tmp_path, "sbx_a") is Reason.SNAPSHOT_INCOMPATIBLE
    record.path.write_bytes(b"")
    assert not Processes(tmp_path, "sbx_a").list().processes
    assert not list(tmp_path.iterdir())


def test_the_environment_is_never_stored(processes):
    assert b"hunter2" not in begin(processes, env={"KEY": "hunter2"}).path.read_bytes()


async def test_a_noisy_process_loses_its_own_output_first(processes, monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "SEGMENT_BYTES", 1000)
    monkeypatch.setattr(limits, "MAX_SANDBOX_OUTPUT_BYTES", 5000)
    quiet = finish(begin(processes, b"quiet"))
    noisy = finish(begin(processes, *[bytes(1000)] * 50))
    assert (await collect(processes, quiet.id)).stdout == b"quiet"
    result = await collect(processes, noisy.id)
    assert (result.dropped, len(result.stdout)) == (46_000, 4000)
    assert sum(path.stat().st_size for path in tmp_path.glob("*.log")) <= 5000


def test_ended_processes_make_way_and_running_ones_are_limited(processes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEPT_PROCESSES", 3)
    monkeypatch.setattr(limits, "MAX_RUNNING_PROCESSES", 2)
    running = begin(processes)
    ended = [finish(begin(processes, b"x")) for _ in range(4)]
    kept = {process.id for process in processes.list().processes}
    assert kept == {running.id, ended[2].id, ended[3].id}
    assert reason_of(processes.get, ended[0].id) is Reason.NOT_FOUND
    begin(processes)
    assert reason_of(begin, processes) is Reason.QUOTA_EXCEEDED


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_cover_every_process_once(processes, newest_first):
    ids = sorted((begin(processes).id for _ in range(5)), reverse=newest_first)
    first = processes.list(3, newest_first=newest_first)
    second = processes.list(3, first.next_page_token, newest_first=newest_first)
    assert [process.id for process in (*first.processes, *second.processes)] == ids
    assert not second.next_page_token


async def test_an_export_is_independent(processes, tmp_path_factory):
    record = begin(processes, b"shared ")
    await copy_logs(processes, folder := tmp_path_factory.mktemp("copy") / "output")
    child = Processes(folder, "sbx_b")
    for owner, data in ((processes, b"parent"), (child, b"child")):
        owner.append(owner.require(record.id), STREAM_STDOUT, data)
        finish(owner.require(record.id))
    assert (await collect(processes, record.id)).stdout == b"shared parent"
    assert (await collect(child, record.id)).stdout == b"shared child"
    assert child.get(record.id).sandbox_id == "sbx_b"


async def test_a_waiting_reader_is_counted_and_hears_of_a_delete(processes, monkeypatch):
    monkeypatch.setattr(limits, "HEARTBEAT_SECONDS", 0.01)
    async with aclosing(processes.read_output(begin(processes).id)) as events:
        assert (await anext(events)).HasField("heartbeat")
        assert processes.waiting_readers == 1
        processes.close()
        with pytest.raises(ServiceError, match="was deleted"):
            await anext(events)
    assert processes.waiting_readers == 0


async def test_a_reader_need_not_follow_and_cannot_start_outside_the_log(processes):
    record = begin(processes, b"so far")
    events = [event async for event in processes.read_output(record.id, 3, follow=False)]
    assert [event.chunk.data for event in events] == [b"far"]
    for offset in (-1, 7):
        assert reason_of(processes.read_output, record.id, offset) is Reason.OUT_OF_RANGE
