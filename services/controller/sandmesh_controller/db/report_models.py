"""The tables of sandboxes' reports. A live sandbox has none until its worker has sent a stay."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.base import Base, Labels

# What `stored_bytes` counts for a row of each table, besides its large columns.
REPORT_ROW_BYTES, CONTENT_ROW_BYTES = 600, 150


class SandboxReport(Base, kw_only=True):
    """A sandbox's usage, and after its delete, what it was."""

    __tablename__ = "sandbox_reports"
    __table_args__ = (
        sa.Index("reports_by_project", "project_id", "sandbox_id"),
        sa.Index("reports_by_age", "project_id", "delete_time"),
        sa.Index("reports_by_alias", "project_id", "alias"),
    )

    sandbox_id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]

    # Of its whole life, as in `CumulativeUsage`.
    cpu_seconds: Mapped[float] = mapped_column(default=0.0)
    running_seconds: Mapped[float] = mapped_column(default=0.0)
    memory_byte_seconds: Mapped[float] = mapped_column(default=0.0)
    commands: Mapped[int] = mapped_column(default=0)
    peak_memory_bytes: Mapped[int] = mapped_column(default=0)
    # Its latest stay, and a `CumulativeUsage` of the stays before that one.
    first_generation: Mapped[int] = mapped_column(default=0)
    earlier_usage: Mapped[bytes] = mapped_column(default=b"")
    network_entries: Mapped[int] = mapped_column(default=0)
    gaps: Mapped[list[str]] = mapped_column(default_factory=list)

    # The rest is set by the delete.
    delete_time: Mapped[float | None] = mapped_column(default=None, index=True)
    create_time: Mapped[float] = mapped_column(default=0.0)
    alias: Mapped[str | None] = mapped_column(default=None)
    template: Mapped[str] = mapped_column(default="")
    labels: Mapped[Labels] = mapped_column(default_factory=dict)
    # The worker that has yet to hand over its last stay.
    awaited_worker_id: Mapped[str | None] = mapped_column(default=None)


class ReportContent(Base, kw_only=True):
    """A report's commands and decisions. They are apart, so that totals and lists read little."""

    __tablename__ = "report_contents"
    __table_args__ = (sa.Index("report_contents_by_project", "project_id", "sandbox_id"),)

    sandbox_id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]
    # A compressed `Stay`.
    sealed_content: Mapped[bytes]
