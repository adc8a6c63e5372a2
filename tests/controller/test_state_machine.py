"""Random requests, faults, late reports and crashes, against the real controller."""

import asyncio
import contextlib
import tempfile
from collections import defaultdict
from pathlib import Path

import sqlalchemy as sa
import structlog
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.project_models import Project
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.scheduling.capacity import load_capacities
from tests.controller.fleets import share_a_store
from tests.controller.world import World, metadata, until
from tests.support import databases

INDEX = st.integers(0, 20)
ORDERS = st.sampled_from(
    [f"{verb}Sandbox" for verb in ("Start", "Pause", "Resume", "Suspend", "Snapshot", "Delete")]
    + ["ApplyEgress"]
)
PATIENCE = st.sampled_from([{"seconds": 0}, {"seconds": 30}])
VMS_PER_WORKER = 3


class Controller(RuleBasedStateMachine):
    backend = databases.DEFAULT

    def __init__(self):
        super().__init__()
        self.undo = contextlib.ExitStack()
        self.logs = self.undo.enter_context(structlog.testing.capture_logs())
        self.run = self.undo.enter_context(asyncio.Runner()).run
        self.world = World(
            Path(self.undo.enter_context(tempfile.TemporaryDirectory())), self.backend
        )
        self.api = self.world.api
        self.boxes, self.deleted, self.old_reports, self.requests = [], set(), [], []
        self.run(self.world.__aenter__())
        self.add_a_worker()
        for worker in self.world.workers:
            worker.capacity.sandboxes = VMS_PER_WORKER
        self.run(self.world.report())

    def add_a_worker(self):
        self.run(self.world.add_worker())

    def ask(self, method, **fields):
        """Makes a request without waiting for its operation. A refusal is a fair answer."""
        fields["request_id"] = str(len(self.requests))
        try:
            operation = self.run(getattr(self.api, method)(**fields))
        except ServiceError as error:
            if error.reason is Reason.INTERNAL:
                raise
            return None
        self.requests.append((method, fields, operation.name))
        named = metadata(operation)
        boxes = (named.sandbox_id, *named.child_ids)
        self.boxes += [box for box in boxes if box and box not in self.boxes]
        return operation

    def box(self, index):
        """Mostly one of the newest, so that requests pile up on the same sandboxes."""
        living = [box for box in self.boxes if box not in self.deleted][-3:]
        choices = living if living and index else self.boxes
        return choices[index % len(choices)]

    def worker(self, index):
        return self.world.workers[index % 2]

    @initialize()
    def begin(self):
        self.boxes = [self.run(self.api.create()) for _ in range(2)]

    @rule(patience=PATIENCE, lifecycle=st.sampled_from([{}, {"ttl": {"seconds": 100}}]))
    def create(self, patience, lifecycle):
        self.ask("CreateSandbox", sandbox={"lifecycle": lifecycle}, capacity_timeout=patience)

    @rule(
        index=INDEX,
        verbs=st.lists(st.sampled_from(["Pause", "Suspend", "Wake", "Restart"]), max_size=4),
    )
    def transitions(self, index, verbs):
        for verb in verbs:
            self.ask(f"{verb}Sandbox", sandbox_id=self.box(index))

    @rule(index=INDEX, patience=PATIENCE)
    def suspend_and_wake(self, index, patience):
        self.ask("SuspendSandbox", sandbox_id=self.box(index))
        self.ask("WakeSandbox", sandbox_id=self.box(index), capacity_timeout=patience)

    @rule(index=INDEX, count=st.integers(1, 2), patience=PATIENCE)
    def fork(self, index, count, patience):
        self.ask("ForkSandbox", sandbox_id=self.box(index), count=count, capacity_timeout=patience)

    @rule(index=INDEX)
    def snapshot(self, index):
        self.ask("CreateSnapshot", snapshot={"sandbox_id": self.box(index)})

    @rule(index=INDEX, patience=PATIENCE, fails=st.booleans(), delete=st.booleans())
    def roll_back(self, index, patience, fails, delete):
        for snapshot in self.run(self.api.ListSnapshots()).snapshots[:1]:
            for worker in self.world.workers:
                worker.rollback_failures = [ServiceError(Reason.GUEST_FAILED, "no answer")] * fails
            fields = {"snapshot_id": snapshot.id, "capacity_timeout": patience}
            self.ask("RollbackSandbox", sandbox_id=self.box(index), **fields)
            if delete:
                self.run(self.api.DeleteSnapshot(snapshot_id=snapshot.id))

    @rule(delete=st.booleans())
    def start_from_snapshot(self, delete):
        for snapshot in self.run(self.api.ListSnapshots()).snapshots[:1]:
            self.ask("CreateSandbox", sandbox={"snapshot": snapshot.id})
            if delete:
                self.run(self.api.DeleteSnapshot(snapshot_id=snapshot.id))

    @rule(index=INDEX)
    def change_policy(self, index):
        policy = {"allow": [f"host{len(self.requests)}.example.com"]}
        self.ask("SetNetworkPolicy", sandbox_id=self.box(index), network_policy=policy)

    @rule(index=INDEX)
    def delete(self, index):
        box = self.box(index)
        if self.ask("DeleteSandbox", sandbox_id=box):
            self.deleted.add(box)

    @precondition(lambda self: self.requests)
    @rule(index=INDEX)
    def repeat_a_request(self, index):
        method, fields, name = self.requests[index % len(self.requests)]
        assert self.run(getattr(self.api, method)(**fields)).name == name

    @rule(index=INDEX, order=ORDERS, fault=st.sampled_from(["hold", "refuse", "lose"]))
    def break_an_order(self, index, order, fault):
        worker = self.worker(index)
        if fault == "refuse":
            worker.refusals[order].append(ServiceError(Reason.DISK_FULL, "no space"))
        elif fault == "lose":
            worker.lost_answers[order] += 1
        elif order not in worker.holds:
            worker.hold(order)

    @rule(index=INDEX, has_run=st.booleans(), wakes=st.integers(0, 2))
    def break_a_start(self, index, has_run, wakes):
        box = self.box(index)
        error = ServiceError(Reason.GUEST_FAILED, "it did not come up")
        homes = [worker for worker in self.world.workers if box in worker.machines]
        (homes or self.world.workers)[0].start_failures.append((error, has_run))
        for verb in ["Suspend"] * bool(wakes) + ["Wake"] * wakes:
            self.ask(f"{verb}Sandbox", sandbox_id=box)

    @rule(index=INDEX, vanishes=st.booleans())
    def break_a_guest(self, index, vanishes):
        worker = self.worker(index)
        for box in sorted(worker.vms())[:1]:
            if vanishes:
                del worker.machines[box]
            else:
                worker.crash_guest(box)

    @rule(index=INDEX, for_long=st.booleans())
    def cut_off(self, index, for_long):
        self.worker(index).cut_off = True
        if for_long:
            self.run(self.world.lose(self.worker(index)))

    @rule()
    def mend(self):
        for worker in self.world.workers:
            worker.cut_off = False
            for order in list(worker.holds):
                worker.let_go(order)
        self.run(self.world.report())

    @rule(index=INDEX)
    def deliver_an_old_report(self, index):
        if self.old_reports:
            self.run(self.api.Report(self.old_reports[index % len(self.old_reports)]))

    @rule(down_for=st.sampled_from([0, 1000]))
    def crash(self, down_for):
        self.run(self.world.restart(down_for=down_for))

    @rule(seconds=st.sampled_from([1, 40, 1000]))
    def wait(self, seconds):
        self.run(self.world.jump(seconds))

    @invariant()
    def nothing_runs_twice_and_nothing_deleted_returns(self):
        first, second = self.world.workers
        self.old_reports += [first.make_report(), second.make_report()]
        assert first.violations == second.violations == []
        self.check_where_they_ran(first, second)
        listed = set(self.run(self.api.ids()))
        assert not listed & self.deleted
        self.deleted |= set(self.boxes) - listed

    def check_where_they_ran(self, first, second):
        assert not {box for box, _ in first.boots} & {box for box, _ in second.boots}

    async def is_at_rest(self):
        await self.world.jump(limits.LEASE_SECONDS / 2)
        if (await self.api.ListOperations(open_only=True)).operations:
            return False

        def read(tx):
            tables = (Sandbox, Snapshot, Project)
            return [tx.sql.scalars(sa.select(table)).all() for table in tables], load_capacities(tx)

        (rows, named, (project,)), capacities = await self.world.controller.db.read(read)
        vms, stored = defaultdict(dict), defaultdict(set)
        for row in rows:
            if row.order is not None or row.reserved != row.has_vm:
                return False
            stored[row.worker_id] |= {row.snapshot_id, row.new_snapshot_id}
            if row.has_vm:
                state = pb.State.Value(f"STATE_{row.state.name}")
                vms[row.worker_id][row.id] = (state, row.egress_revision)
        for snapshot in named:
            worker = self.world.workers[int(snapshot.worker_id[-1])]
            assert snapshot.stored_id in (worker.shared or worker.snapshots)
            stored[snapshot.worker_id].add(snapshot.stored_id)
        assert {each.id: each.allocated.sandboxes for each in capacities} == {
            worker.id: len(vms[worker.id]) for worker in self.world.workers
        }
        assert project.sandboxes == sum(row.state is not State.DELETED for row in rows)
        assert project.active_sandboxes == sum(row.has_vm for row in rows)
        if self.world.worker.shared is not None:
            every = set().union(*stored.values())
            stored = {worker.id: every for worker in self.world.workers}
        return all(
            vms[worker.id]
            == {
                box: (machine.seen.state, machine.seen.egress_revision)
                for box, machine in worker.machines.items()
                if machine.has_vm
            }
            and set(worker.machines) <= {row.id for row in rows if row.worker_id == worker.id}
            and worker.snapshots <= stored[worker.id]
            for worker in self.world.workers
        )

    def teardown(self):
        """Once the faults stop, every operation ends and the workers match the rows."""
        with self.undo:
            try:
                for worker in self.world.workers:
                    worker.refusals.clear()
                self.mend()
                self.run(until(self.is_at_rest))
                self.nothing_runs_twice_and_nothing_deleted_returns()
                assert [entry for entry in self.logs if entry["log_level"] == "error"] == []
            finally:
                self.run(self.world.__aexit__())


class Fleet(Controller):
    """The workers share a store, so sandboxes move."""

    backend = databases.POSTGRES

    def add_a_worker(self):
        self.run(share_a_store(self.world, 2))

    def check_where_they_ran(self, first, second):
        assert not first.vms() & second.vms()
        assert not set(first.boots) & set(second.boots)

    @rule(index=INDEX, patience=PATIENCE)
    def drain(self, index, patience):
        self.run(self.api.UncordonWorker(worker_id=self.worker(index + 1).id))
        self.ask("DrainWorker", worker_id=self.worker(index).id, capacity_timeout=patience)
        self.run(self.world.controller.timers.tick())

    @rule(index=INDEX)
    def uncordon(self, index):
        self.run(self.api.UncordonWorker(worker_id=self.worker(index).id))

    @rule(index=INDEX)
    def read_processes(self, index):
        if not any(worker.cut_off or worker.holds for worker in self.world.workers):
            # Or it would wait, in real time, for a start whose lease has lapsed.
            self.run(self.world.report())
            with contextlib.suppress(ServiceError):
                self.run(self.api.RouteSandbox(project_id="prj_a", sandbox_id=self.box(index)))


TestRandomHistories, TestRandomHistoriesOfAFleet = Controller.TestCase, Fleet.TestCase
TestRandomHistories.settings = settings(
    max_examples=20,
    stateful_step_count=40,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestRandomHistoriesOfAFleet.settings = settings(TestRandomHistories.settings, max_examples=5)
