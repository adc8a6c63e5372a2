"""What the controller needs to know of a worker in order to call it."""

from dataclasses import dataclass
from typing import Self

import sqlalchemy as sa

from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_models import Worker

_WORKER = sa.select(Worker.report, Worker.lease_expire_time).where(Worker.id == sa.bindparam("id"))


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's addresses, store and abilities. `ReportRequest` describes each field."""

    id: str
    control_address: str
    data_address: str
    store_id: str
    store_shared: bool
    compatibility: str
    protocol: int
    problem: str

    @classmethod
    def from_report(cls, report: ReportRequest) -> Self:
        return cls(
            id=report.worker_id,
            control_address=report.control_address,
            data_address=report.data_address,
            store_id=report.store_id,
            store_shared=report.store_shared,
            compatibility=report.compatibility,
            protocol=report.protocol,
            problem=report.problem,
        )


def load_worker(tx: Transaction, worker_id: str | None) -> WorkerInfo:
    """Reads a worker, as of its last report."""
    return load_worker_and_lease(tx, worker_id)[0]


def load_worker_and_lease(tx: Transaction, worker_id: str | None) -> tuple[WorkerInfo, float]:
    """Reads a worker and the end of its lease, in one query.

    It does not flush, which would write a new sandbox twice: before and after its first order.
    """
    report, lease_expire_time = tx.sql.connection().execute(_WORKER, {"id": worker_id}).one()
    return WorkerInfo.from_report(ReportRequest.FromString(report)), lease_expire_time
