"""How much memory a worker offers when it may hand out more than it has."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh_common.settings import Settings
from sandmesh_worker import limits
from sandmesh_worker.vm import capacity
from sandmesh_worker.vm.capacity import MIB, Capacity, memory_offer
from sandmesh_worker.volume import Volume

PLENTY = 1 << 30
amounts = st.integers(0, 1 << 20)


@pytest.mark.parametrize(
    ("held", "used", "available", "offer"),
    [
        (0, 0, PLENTY, 4096),
        (4096, 512, PLENTY, 7680),
        (7680, 1024, PLENTY, 8192),
        (6144, 4096, PLENTY, 6144),
        (6144, 5000, PLENTY, 5240),
        (6144, 512, limits.HOST_RESERVE_MIB + 100, 6244),
    ],
)
def test_the_offer_follows_measured_use(held, used, available, offer):
    assert memory_offer(4096, 2, held, used, available) == offer


@given(amounts, st.floats(1, 16), amounts, amounts, amounts)
def test_whatever_is_admitted_past_the_budget_fits_whole(budget, ratio, held, used, available):
    offer = memory_offer(budget, ratio, held, used, available)
    assert budget <= offer <= budget * ratio
    if offer > budget:
        assert used + (offer - held) <= budget
        assert offer - held <= available - limits.HOST_RESERVE_MIB


@pytest.mark.parametrize(("ratio", "idle_offer"), [(1, 1024), (3, 1948)])
def test_a_worker_overcommits_only_if_told_to_and_stops_as_guests_grow(
    tmp_path, monkeypatch, ratio, idle_offer
):
    assert capacity.available_memory_mib() > 0
    monkeypatch.setattr(capacity, "available_memory_mib", lambda: PLENTY)
    host = Capacity(
        Settings(worker_memory_mib=1024, worker_memory_overcommit=ratio), Volume(tmp_path)
    )
    measured = host.review_memory(1024, lambda: 100 * MIB)
    assert (measured.headroom_mib if measured else 0) == idle_offer - 1024
    assert host.total.memory_mib == idle_offer
    host.review_memory(1024, lambda: 1024 * MIB)
    assert host.total.memory_mib == 1024
