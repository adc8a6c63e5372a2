"""A sandbox's usage over time."""

import math
from itertools import pairwise

import pytest

from sandmesh_worker.history import usage_samples
from sandmesh_worker.history.usage_samples import Reading

NOON, HOUR = 1_800_000_000, 3600


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "usage").touch()
    return path


def add(file, time, busy=1.0, memory=1):
    usage_samples.add(file, Reading(time, 5.0, busy, memory, 7, 2, 512, 4096))


def spans(file, start=0, end=math.inf):
    found = usage_samples.read(file, start, end)
    return [(each.start_time.seconds - NOON, each.interval.seconds) for each in found]


def test_days_of_running_keep_an_hour_in_detail_and_a_day_by_the_minute(file):
    times = [*range(0, 49 * HOUR, 60), *range(49 * HOUR, 50 * HOUR, 5)]
    for time in times:
        add(file, NOON + time)
    kept = spans(file)
    assert (kept[0], kept[-720], kept[-1]) == ((26 * HOUR, 60), (49 * HOUR, 5), (times[-1], 5))
    assert all(start + length == later for (start, length), (later, _) in pairwise(kept))
    assert file.stat().st_size < 86 << 10


def test_a_minute_has_the_mean_of_its_cpu_and_the_peak_of_its_memory(file):
    for time, busy, memory in ((0, 5, 10), (5, 0, 30), (10, 1, 20), (2 * HOUR, 9, 1)):
        add(file, NOON + time, busy, memory)
    minute, recent = usage_samples.read(file, 0, math.inf)
    assert (minute.cpu_percent, minute.memory_bytes, minute.interval.seconds) == (40, 30, 60)
    assert (recent.cpu_percent, recent.disk_bytes, recent.resources.vcpus) == (100, 7, 2)


def test_a_range_has_the_samples_that_overlap_it_and_a_pause_is_a_gap(file):
    for time in (0, 5, 10, 600):
        add(file, NOON + time)
    assert spans(file, NOON + 9, NOON + 600) == [(5, 5), (10, 5), (600, 5)]
    assert spans(file, NOON + 15, NOON + 599) == []


def test_a_file_that_is_cut_short_or_missing_gives_what_it_has(file):
    for time in (0, 5):
        add(file, NOON + time)
    file.write_bytes(file.read_bytes()[:60])
    assert spans(file) == [(0, 5)]
    file.unlink()
    assert spans(file) == []
