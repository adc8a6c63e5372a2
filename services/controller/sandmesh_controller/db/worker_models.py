"""The tables of workers, and of the VMMs that they may no longer run."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.base import Base


class Worker(Base, kw_only=True):
    """A worker's last report, lease and load, and what an operator has done to it."""

    __tablename__ = "workers"

    id: Mapped[str] = mapped_column(primary_key=True)
    # Its last `ReportRequest`, without the lists of sandboxes and snapshots.
    report: Mapped[bytes]
    heartbeat_time: Mapped[float]
    lease_expire_time: Mapped[float]
    # The snapshots' ids and templates' digests that it needs no download for, between spaces.
    cached: Mapped[str] = mapped_column(default="", server_default="", deferred=True)
    # False from a probe that it did not answer until its next report.
    reachable: Mapped[bool] = mapped_column(default=True, server_default=sa.true())
    cordoned: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    # Its open drain's operation.
    drain_id: Mapped[str | None] = mapped_column(default=None)
    # An operator has declared it gone for good.
    removed: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
    # Its load. See `capacity.recount`.
    sandboxes: Mapped[int] = mapped_column(default=0, server_default="0")
    vcpus: Mapped[int] = mapped_column(default=0, server_default="0")
    memory_mib: Mapped[int] = mapped_column(default=0, server_default="0")
    disk_mib: Mapped[int] = mapped_column(default=0, server_default="0")
    owed_disk_mib: Mapped[int] = mapped_column(default=0, server_default="0")
    starting: Mapped[int] = mapped_column(default=0, server_default="0")


class RetiredVmm(Base, kw_only=True):
    """A VMM with which nothing may start or be restored. See `workers.vmms`."""

    __tablename__ = "retired_vmms"

    name: Mapped[str] = mapped_column(primary_key=True)
