"""A request starts one process, also after that process's record has been evicted."""

import time

import pytest

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_worker.guest import Processes, limits
from sandmesh_worker.guest.record import digest
from sandmesh_worker.guest.tombstones import Tombstones
from tests.guest.copies import copy_logs


def key(number, fingerprint=b"same"):
    return StartKey(request=digest(str(number).encode()), fingerprint=fingerprint)


def run(processes, number):
    record = processes.add(Process(id=new_id("prc"), argv=["true"]), key(number))
    processes.lose(record, "it is over")
    return record.id


def reason(call, *arguments):
    with pytest.raises(ServiceError) as caught:
        call(*arguments)
    return caught.value.reason


async def test_requests_are_known_to_the_next_worker_and_to_a_snapshot(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEPT_PROCESSES", 3)
    first = Processes(tmp_path / "first", "sbx")
    ids = [run(first, number) for number in range(100)]
    await copy_logs(first, tmp_path / "copy")

    for processes in (first, *(Processes(tmp_path / name, "sbx") for name in ("first", "copy"))):
        assert {reason(processes.started_by, key(n)) for n in range(97)} == {Reason.NOT_FOUND}
        assert processes.started_by(key(99)).id == ids[99]
        assert processes.get(ids[99]) == first.get(ids[99])
        assert reason(processes.started_by, key(99, b"other")) is Reason.REQUEST_ID_REUSED
        assert processes.started_by(key(100)) is None


def test_a_full_set_refuses_and_forgets_nothing_until_entries_expire(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TOMBSTONES", 64)
    tombstones, now = Tombstones(tmp_path), time.time()
    old, young, new = (b"\0" + digest(name)[1:] for name in (b"old", b"young", b"new"))
    tombstones.add(old)
    monkeypatch.setattr(time, "time", lambda: now + limits.TOMBSTONE_SECONDS - 5)
    tombstones.add(young)
    assert reason(tombstones.add, new) is Reason.QUOTA_EXCEEDED
    assert [each in tombstones for each in (old, young, new)] == [True, True, False]

    monkeypatch.setattr(time, "time", lambda: now + limits.TOMBSTONE_SECONDS + 5)
    tombstones.add(new)
    assert [each in tombstones for each in (old, young, new)] == [False, True, True]


def test_an_entry_that_a_crash_cut_short_spoils_no_other(tmp_path):
    tombstones = Tombstones(tmp_path)
    first, second = (b"\0" + digest(name)[1:] for name in (b"first", b"second"))
    tombstones.add(first)
    (path,) = tombstones.files()
    path.write_bytes(path.read_bytes() + b"cut")
    tombstones.add(second)
    assert (first in tombstones, second in tombstones, path.stat().st_size) == (True, True, 40)
