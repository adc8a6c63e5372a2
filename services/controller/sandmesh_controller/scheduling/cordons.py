"""What an operator does to a worker, short of a drain: find, cordon and remove it."""

import sqlalchemy as sa

from sandmesh.v1 import workers_pb2
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.models import Sandbox, Snapshot, Worker
from sandmesh_controller.db.template_models import Build, BuiltTemplate
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, fields, views
from sandmesh_controller.scheduling.capacity import Room, load_rooms

_UNMENTIONED = sa.delete(Worker).where(
    Worker.removed == sa.true(),
    *(
        ~sa.exists().where(table.worker_id == Worker.id)
        for table in (Sandbox, Snapshot, BuiltTemplate, Build)
    ),
)


def find(tx: Transaction, name: str) -> Room:
    """By id, or by the name of its machine."""
    if not name:
        raise fields.invalid("worker_id", "is required")
    rooms = load_rooms(tx)
    found = [room for room in rooms if room.id == name]
    found = found or [room for room in rooms if room.report.host == name]
    if not found:
        raise access.not_found("worker", name, "worker_id")
    if len(found) > 1:
        listed = ", ".join(room.id for room in found)
        raise fields.invalid("worker_id", f"is the host of several workers; choose from {listed}")
    return found[0]


def set_cordon(tx: Transaction, worker_id: str, *, cordoned: bool) -> None:
    tx.sql.get_one(Worker, worker_id).cordoned = cordoned
    tx.room_changed |= not cordoned


def remove(tx: Transaction, room: Room) -> None:
    """Destroys nothing. A worker that reports again is back, and stops what it should not run."""
    if room.leased:
        raise ServiceError(
            Reason.IN_USE,
            f"worker {room.id} reported {tx.now - room.heartbeat_time:.0f} seconds ago; drain it, "
            "stop it, and remove it once it is listed as having stopped reporting",
            field="worker_id",
        )
    tx.sql.execute(_UNMENTIONED)
    worker = tx.sql.get_one(Worker, room.id)
    # The row stays while others name it. Its grace period is over.
    worker.removed, worker.lease_expire_time = True, 0.0


def view(room: Room) -> workers_pb2.Worker:
    report = room.report
    return workers_pb2.Worker(
        id=report.worker_id,
        healthy=not room.problem,
        problem=room.problem,
        isolation=report.isolation,
        driver=report.driver,
        driver_version=report.driver_version,
        driver_reason=report.driver_reason,
        capacity=report.capacity,
        allocated=room.allocated,
        heartbeat_time=views.timestamp(room.heartbeat_time),
        cordoned=room.cordoned,
        draining=room.draining,
        shared_store=report.store_shared,
        host=report.host,
    )
