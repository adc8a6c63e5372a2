"""A real controller on PostgreSQL, with fake workers that hold many sandboxes."""

import asyncio
import contextlib
import functools
import os
import sys
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sandmesh.v1 import permissions_pb2
from sandmesh.v1.quotas_pb2 import QuotaAmounts
from sandmesh_checks.harness.failure import expect
from sandmesh_common import rpc
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1 import worker_pb2, worker_pb2_grpc
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.settings import Settings
from sandmesh_controller.db.enums import IdleAction, State
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.runner import open_db
from sandmesh_controller.db.sandbox_models import Event, Sandbox, SandboxLabel
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import views
from sandmesh_controller.sandboxes.settling import settle
from sandmesh_controller.scheduling import quotas
from tests.controller.fake_worker import FakeMachine, FakeWorker
from tests.controller.world import Caller
from tests.support.postgres import shared_settings

WORKERS = 100
# The newest sandboxes have a rare label or a rare state, so a scan would come to them last.
RARE = 25
PROJECT = "prj_large"
_SEED_BATCH = 250


@dataclass
class Fleet:
    settings: Settings
    channels: dict[rpc.Service, Any] = field(default_factory=dict)
    workers: list[Any] = field(default_factory=list)
    # The sandboxes of `PROJECT`.
    ids: list[str] = field(default_factory=list)

    @property
    def api(self) -> Any:
        scopes = permissions_pb2.Scope.values()
        principal = Principal(project_id=PROJECT, credential_id="key", scopes=scopes)
        return Caller(self, principal)  # type: ignore[no-untyped-call]

    async def report(self) -> None:
        for worker in self.workers:
            await self.api.Report(worker.make_report())

    @contextlib.asynccontextmanager
    async def reporting(self, period: float) -> AsyncIterator[None]:
        """Each worker reports as a real one does: it waits for the answer, and then rests."""

        async def keep_reporting(index: int) -> None:
            await asyncio.sleep(period * index / WORKERS)
            while True:
                await self.api.Report(self.workers[index].make_report())
                await asyncio.sleep(period)

        async with asyncio.TaskGroup() as tasks:
            loops = [tasks.create_task(keep_reporting(index)) for index in range(WORKERS)]
            yield
            for loop in loops:
                loop.cancel()


@contextlib.asynccontextmanager
async def simulated_fleet(postgres: Any, home: Path, size: int) -> AsyncIterator[Fleet]:
    home.mkdir()
    url = postgres.new_database()
    given = shared_settings(url, home) | {"home": str(home), "run_folder": str(home / "run")}
    # One fleet is silent while the other is measured.
    given["worker_grace_seconds"] = "86400"
    fleet = Fleet(Settings.model_validate(given))
    fleet.settings.make_run_dir("rpc", mode=0o700)
    async with contextlib.AsyncExitStack() as undo:
        environment = os.environ | {f"SANDMESH_{name.upper()}": given[name] for name in given}
        environment["SANDMESH_LOG_LEVEL"] = "warning"
        controller = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "sandmesh_controller", env=environment
        )
        await _serve_workers(undo, fleet, home)
        undo.push_async_callback(controller.wait)
        undo.callback(_end, controller)
        for caller in (rpc.Service.GATEWAY, rpc.Service.WORKER):
            address = rpc.address(fleet.settings, callee=rpc.Service.CONTROLLER, caller=caller)
            fleet.channels[caller] = await undo.enter_async_context(rpc.connect(address))
        await fleet.report()
        await _seed(fleet, size)
        await fleet.report()
        postgres.sql("VACUUM ANALYZE", url)
        listed = (await fleet.api.ListWorkers()).workers
        held = sum(worker.allocated.sandboxes for worker in listed)
        expect(held == size, f"the workers hold {held} sandboxes, and not {size}")
        yield fleet
        expect(not any(worker.violations for worker in fleet.workers), "a worker was misused")


def _end(process: asyncio.subprocess.Process) -> None:
    # An interrupt from the terminal has reached it too.
    with contextlib.suppress(ProcessLookupError):
        process.terminate()


async def _serve_workers(undo: contextlib.AsyncExitStack, fleet: Fleet, home: Path) -> None:
    shared: dict[str, object] = {}
    for index in range(WORKERS):
        path = home / f"{index}.sock"
        worker: Any = FakeWorker(new_id("wrk"), f"unix:{path}", time.time)  # type: ignore[no-untyped-call]
        worker.store_id, worker.shared, worker.capacity.sandboxes = "s3://fake", shared, 250
        add = functools.partial(worker_pb2_grpc.add_MachineServiceServicer_to_server, worker)
        await undo.enter_async_context(rpc.serve_socket(path, add))
        fleet.workers.append(worker)


async def _seed(fleet: Fleet, size: int) -> None:
    """Creates one sandbox through the API, and copies its rows. All have a VM."""
    fleet.ids.append(await fleet.api.create())
    async with open_db(fleet.settings, time.time, settle) as db:
        for start in range(1, size, _SEED_BATCH):
            numbers = range(start, min(start + _SEED_BATCH, size))
            copy = functools.partial(_copy_rows, fleet=fleet, numbers=numbers, size=size)
            copies = await db.write(copy, lock_key="simulation")
            for number, sandbox in zip(numbers, copies, strict=True):
                seen = worker_pb2.Observation(
                    sandbox_id=sandbox.id,
                    generation=sandbox.observed_generation,
                    version=sandbox.observed_version,
                    state=views.WIRE_STATES[sandbox.state],
                    ready=sandbox.ready,
                    egress_revision=sandbox.enforced_revision,
                    has_run=True,
                )
                fleet.workers[number % WORKERS].machines[sandbox.id] = FakeMachine(seen)
                if sandbox.project_id == PROJECT:
                    fleet.ids.append(sandbox.id)


def _copy_rows(tx: Transaction, fleet: Fleet, numbers: range, size: int) -> list[Sandbox]:
    first = tx.sql.get_one(Sandbox, fleet.ids[0])
    create = tx.sql.scalars(sa.select(Operation).where(Operation.sandbox_id == first.id)).one()
    # Any quota makes each create look at what its project uses.
    tx.project(PROJECT).limits = QuotaAmounts(vcpus=1 << 20).SerializeToString()
    tx.loads_changed.update(worker.id for worker in fleet.workers if size - 1 in numbers)
    copies = []
    for number in numbers:
        from_last = size - 1 - number
        # A project has at most 10,000, and more are yet to be created in this one.
        project = tx.project("prj_small" if number <= size // 10 else PROJECT)
        sandbox = Sandbox(**_columns(first, id=new_id("sbx"), project_id=project.id))
        sandbox.worker_id = fleet.workers[number % WORKERS].id
        sandbox.sealed_env = tx.vault.seal_env({}, sandbox.id)
        sandbox.labels = {"team": str(number % 10), "job": str(number)}
        sandbox.idle_action, sandbox.counted, sandbox.counted_active = IdleAction.NONE, False, False
        if from_last < RARE:
            sandbox.labels["rare"] = "yes"
        elif from_last < 2 * RARE:
            sandbox.state, sandbox.ready = State.PAUSED, False
        project.event_sequence += 1
        own: dict[str, Any] = {
            "project_id": project.id,
            "sandbox_id": sandbox.id,
            "labels": sandbox.labels,
        }
        change: dict[str, Any] = {
            "state": sandbox.state,
            "previous_state": None,
            "cause": "requested",
        }
        tx.sql.add(sandbox)
        tx.sql.add(Operation(**_columns(create, id=new_id("op"), **own)))
        tx.sql.add(Event(**own, **change, sequence=project.event_sequence, time=tx.now))
        quotas.account(tx, sandbox)
        copies.append(sandbox)
    labels = [
        {"project_id": each.project_id, "sandbox_id": each.id, "key": key, "value": value}
        for each in copies
        for key, value in each.labels.items()
    ]
    tx.sql.execute(sa.insert(SandboxLabel), labels)
    return copies


def _columns(row: Sandbox | Operation, **changes: object) -> dict[str, Any]:
    names = row.__mapper__.column_attrs.keys()
    return {name: getattr(row, name) for name in names if name != "row_version"} | changes
