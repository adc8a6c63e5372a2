"""The cap on names under wildcards belongs to the sandbox, wherever and however it runs."""

import json
import shutil
import signal
import time
from itertools import count
from pathlib import Path

import pytest

from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig, ForgetRequest
from sandmesh_common.settings import load_settings
from sandmesh_egress.limits import MAX_WILDCARD_NAMES, WILDCARD_WINDOW_SECONDS
from sandmesh_egress.sandboxes.registry import Registry
from sandmesh_egress.sandboxes.state import ExportedState, SlotRecords, node_folder
from sandmesh_egress.sandboxes.wildcards import NameBudget
from sandmesh_worker import limits as worker_limits
from sandmesh_worker.network.egress import Network, connect_to_egress
from tests.egress.far_end import ALLOWED

RULE = "*.wild.test"
# What the egress service of 0.1.0 wrote for a sandbox with the rule `*.test:22`, which had looked
# up `db.test` and `denied.example`.
RELEASED = Path(__file__).parent / "released"
_numbers = count()


@pytest.fixture
def nearly_spent(node, far):
    """A sandbox with two names left, one of which it has just used."""
    far.zone[RULE] = [ALLOWED]
    names = [(f"old{number}.wild.test", time.time()) for number in range(MAX_WILDCARD_NAMES - 2)]
    guest = node.sandbox(RULE, state=ExportedState(names=names).encode(0))
    assert guest.resolve("first.wild.test") == [ALLOWED]
    return guest


def new_names(guest):
    """How many of three new names it can look up."""
    return sum(guest.resolve(f"new{next(_numbers)}.wild.test") == [ALLOWED] for _ in range(3))


def leave(node, guest, *, for_another_node=False):
    node.remove(guest)
    if for_another_node:
        node.egress.Forget(ForgetRequest(sandbox_id=guest.id))


def come_back(node, guest, state=b""):
    node.enforce(again := node.guest(guest.id), RULE, state=state)
    return again


@pytest.mark.parametrize("moved", [False, True], ids=["here", "on another node"])
def test_a_wake_gives_no_new_names(node, far, nearly_spent, moved):
    guest = nearly_spent
    for left in (1, 0):
        state = node.export(guest)
        leave(node, guest, for_another_node=moved)
        guest = come_back(node, guest, state)
        assert new_names(guest) == left
    assert len(set(far.asked())) == 2
    assert guest.resolve("first.wild.test") == [ALLOWED]


@pytest.mark.parametrize("older_snapshot", [False, True], ids=["cold", "from an older snapshot"])
def test_a_restart_gives_no_new_names(node, nearly_spent, older_snapshot):
    state = node.export(nearly_spent) if older_snapshot else b""
    assert new_names(nearly_spent) == 1
    leave(node, nearly_spent)
    guest = come_back(node, nearly_spent, state)
    assert new_names(guest) == 0
    assert guest.resolve("first.wild.test") == [ALLOWED]


def test_changing_the_policy_gives_no_new_names(node, nearly_spent):
    for revision, rules in enumerate(([RULE, "db.test"], [], ["*.test"], [RULE]), start=2):
        node.enforce(nearly_spent, *rules, revision=revision)
    assert new_names(nearly_spent) == 1


def test_a_restart_of_the_service_gives_no_new_names_with_or_without_a_slot(node, nearly_spent):
    parked = node.sandbox(RULE, state=node.export(nearly_spent))
    assert new_names(parked) == 1
    leave(node, parked)
    node.stop(signal.SIGKILL)
    node.start()
    assert new_names(nearly_spent) == 1
    assert new_names(come_back(node, parked)) == 0


def test_a_copy_starts_with_its_sources_count_and_then_counts_alone(node, nearly_spent):
    state = node.export(nearly_spent)
    children = [node.sandbox(RULE, state=state) for _ in range(2)]
    assert [new_names(guest) for guest in (*children, nearly_spent)] == [1, 1, 1]
    assert new_names(node.sandbox(RULE)) == 3


def test_a_failed_export_gives_no_new_names(node, nearly_spent, monkeypatch):
    async def as_worker(call):
        async with connect_to_egress(node.settings) as channel:
            return await call(Network(channel, node.slots))

    def wake():
        guest = node.guest(nearly_spent.id)
        config = EgressConfig(revision=1, policy=NetworkPolicy(allow=[RULE, "db.test"]))
        node.wait(as_worker(lambda network: network.enforce(guest.slot, guest.id, config, state)))
        return guest

    node.service.send_signal(signal.SIGSTOP)
    try:
        with monkeypatch.context() as patch:
            patch.setattr(worker_limits, "EGRESS_CALL_SECONDS", 0)
            state = node.wait(as_worker(lambda network: network.export_state(nearly_spent.id)))
    finally:
        node.service.send_signal(signal.SIGCONT)
    leave(node, nearly_spent)
    here = wake()
    assert new_names(here) == 1

    leave(node, here, for_another_node=True)
    elsewhere = wake()
    assert new_names(elsewhere) == 0
    assert elsewhere.resolve("db.test") == [ALLOWED]


def test_a_deleted_sandbox_leaves_no_count(node, nearly_spent):
    path = node.settings.home / "egress/names" / nearly_spent.id
    assert path.exists()
    node.egress.Forget(ForgetRequest(sandbox_id=nearly_spent.id))
    assert not path.exists()


def test_the_state_and_the_log_of_the_first_release_still_load(node, far):
    guest = node.guest("sbx_released")
    shutil.copy(RELEASED / "log", node.settings.home / "egress/logs" / guest.id)
    assert [entry.host for entry in node.log(guest)] == ["db.test", "denied.example"]
    node.egress.Forget(ForgetRequest(sandbox_id=guest.id))

    node.enforce(guest, "*.test:22", state=(RELEASED / "state.json").read_bytes())
    assert [entry.host for entry in node.log(guest)] == ["db.test", "denied.example"]
    assert guest.reaches(ALLOWED, 22)
    far.zone[RULE] = [ALLOWED]
    assert new_names(guest) == 3


def test_a_slots_record_of_the_first_release_still_loads(tmp_path):
    settings = load_settings({"SANDMESH_HOME": str(tmp_path)}, file=False)
    shutil.copy(RELEASED / "slots.key", settings.make_state_dir("egress"))
    try:
        records = SlotRecords(settings)
        shutil.copy(RELEASED / "slot-0", node_folder(settings) / "0")
        [saved] = records.load()
    finally:
        shutil.rmtree(settings.run_dir)
    assert list(saved.request.config.policy.allow) == ["*.test:22"]
    assert [name for name, _ in saved.pins] == ["db.test"]


def spend_all(budget, now):
    return sum(budget.spend(f"n{next(_numbers)}", now) for _ in range(MAX_WILDCARD_NAMES + 1))


def test_names_come_back_an_hour_after_their_use_and_the_file_stays_small(tmp_path):
    path = tmp_path / "names"
    for hour in range(8):
        now = hour * WILDCARD_WINDOW_SECONDS
        assert spend_all(NameBudget(path, now), now) == MAX_WILDCARD_NAMES
        almost = now + WILDCARD_WINDOW_SECONDS - 1
        assert spend_all(NameBudget(path, almost), almost) == 0
    assert len(path.read_bytes().splitlines()) < 5 * MAX_WILDCARD_NAMES


@pytest.mark.parametrize("lost_at", [0, 10**9], ids=["now", "by a clock that is ahead"])
def test_a_lost_count_costs_one_window(tmp_path, lost_at):
    budget = NameBudget(tmp_path / "names", 0)
    budget.restore([], 0, lost_at)
    assert spend_all(budget, WILDCARD_WINDOW_SECONDS - 1) == 0
    assert spend_all(budget, WILDCARD_WINDOW_SECONDS) == MAX_WILDCARD_NAMES


def test_a_count_that_cannot_be_written_holds_and_is_written_later(tmp_path):
    registry, now = Registry(tmp_path), time.time()
    (tmp_path / "names").rmdir()
    assert spend_all(registry.names("sbx_a"), now) == MAX_WILDCARD_NAMES
    registry.save_names()
    assert spend_all(registry.names("sbx_a"), now) == 0

    (tmp_path / "names").mkdir()
    registry.save_names()
    assert spend_all(Registry(tmp_path).names("sbx_a"), now) == 0


@pytest.mark.parametrize("names", [7, [7], [["a"]], [["a", "1"]], [["a", float("nan")]]])
def test_a_damaged_count_in_a_snapshot_is_refused(names):
    state = json.loads(ExportedState().encode(0)) | {"names": names}
    with pytest.raises(ServiceError, match="damaged"):
        ExportedState.decode(json.dumps(state).encode(), 0)
