"""Finds the worker that can answer for a sandbox's processes and output, without waking it.

A suspended sandbox whose worker has gone, or is about to, is first taken in by another one.
"""

import asyncio
from dataclasses import dataclass

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller import limits
from sandmesh_controller.clients import Peers, load_worker
from sandmesh_controller.db.models import Sandbox, State, Worker
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.scheduling import placement
from sandmesh_controller.scheduling.capacity import load_rooms
from sandmesh_controller.workers import observations, orders


@dataclass(frozen=True)
class Whereabouts:
    sandbox: Sandbox
    # Unset until it has been placed.
    worker: ReportRequest | None = None
    # A start is bringing it to another worker.
    on_its_way: bool = False
    # The worker that must take it in first.
    new_host: str = ""


def _look(tx: Transaction, caller: Principal, name: str) -> Whereabouts:
    sandbox = access.find_sandbox(tx, caller, name)
    if sandbox.worker_id is None:
        return Whereabouts(sandbox)
    worker = tx.sql.get_one(Worker, sandbox.worker_id)
    report = load_worker(tx, worker.id)[0]
    arrived = not 0 < sandbox.observed_generation < sandbox.arrival_generation
    if not arrived and sandbox.reserved:
        return Whereabouts(sandbox, on_its_way=True)
    staying = worker.lease_expire_time > tx.now and worker.reachable and not worker.cordoned
    if sandbox.state is State.SUSPENDED and not sandbox.reserved and not (arrived and staying):
        hosts = [
            room
            for room in load_rooms(tx, sandbox.snapshot_id or "")
            if room.report.store_id == sandbox.snapshot_store_id and not room.problem
        ]
        hosts.sort(key=lambda room: (room.cordoned, room.id != worker.id, not room.has_data))
        if hosts and not (arrived and hosts[0].id == worker.id):
            return Whereabouts(sandbox, new_host=hosts[0].id)
        if not arrived:
            raise placement.no_worker()
    if worker.removed:
        message = f"worker {worker.id} was removed, and no other has sandbox {sandbox.id}"
        raise ServiceError(Reason.WORKER_LOST, message)
    return Whereabouts(sandbox, report)


async def locate(store: Store, peers: Peers, caller: Principal, name: str) -> Whereabouts:
    def look(tx: Transaction) -> Whereabouts:
        return _look(tx, caller, name)

    def move(tx: Transaction) -> orders.Order | None:
        if not (found := look(tx)).new_host:
            return None
        sandbox = found.sandbox
        placement.move(sandbox, found.new_host)
        sandbox.generation = max(sandbox.generation, sandbox.arrival_generation)
        tx.touch(sandbox)
        return orders.load_hosting(tx, sandbox)

    deadline = asyncio.get_running_loop().time() + limits.QUERY_SECONDS
    found = await store.read(look)
    with store.signals.listen(found.sandbox.id) as changes:
        while found.on_its_way or found.new_host:
            if (left := deadline - asyncio.get_running_loop().time()) <= 0:
                message = f"sandbox {found.sandbox.id} is moving to another worker; try again"
                raise ServiceError(Reason.UNAVAILABLE, message)
            if found.new_host and (order := await store.write(move)):
                await _host(store, peers, order)
            if (found := await store.read(look)).on_its_way:
                await changes.wait(left)
    return found


async def _host(store: Store, peers: Peers, order: orders.Order) -> None:
    seen = await orders.send_hosting(peers, order)

    def record(tx: Transaction) -> None:
        sandbox = tx.sandbox(order.sandbox.id)
        if sandbox is not None and sandbox.worker_id == order.sandbox.worker_id:
            observations.observe(tx, sandbox, seen)

    await store.write(record)
