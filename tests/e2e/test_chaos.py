"""A short chaos run with every fault. `python -m tests.e2e.chaos` is the long one."""

import pytest

from tests.e2e.chaos.run import DISK_SIZE, run_chaos
from tests.support.host_disk import stack_on_own_disk


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_crashes_and_a_full_disk_lose_nothing_that_was_acknowledged():
    with stack_on_own_disk(size=DISK_SIZE) as (stack, disk):
        tally = run_chaos(stack, disk, seed=1, operations=120, kills=18)
        assert (len(tally.kills), len(tally.fills)) == (9, 2)
        assert tally.problems == []
