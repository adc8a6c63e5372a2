"""The tables of operations, and of the results that a repeated request gets."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column, relationship

from sandmesh_controller.db.base import Base, Labels
from sandmesh_controller.db.enums import Cause, Verb


class SharedResult(Base, kw_only=True):
    """The large fields of a `Sandbox` that is the result of operations. See `shared_results`."""

    __tablename__ = "shared_results"

    # A keyed hash of the project and the fields.
    id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]
    sealed_fields: Mapped[bytes]


class Operation(Base, kw_only=True):
    """A change that takes time, and its result once it has ended."""

    __tablename__ = "operations"
    __table_args__ = (
        sa.Index("operations_by_project", "project_id", "id"),
        sa.Index("operations_by_sandbox", "sandbox_id", "end_time"),
        sa.Index("operations_by_parent", "parent_id", "end_time"),
    )

    id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]
    verb: Mapped[Verb]
    cause: Mapped[Cause] = mapped_column(default=Cause.REQUESTED)
    credential_id: Mapped[str] = mapped_column(default="")
    # What a label-limited key must match to see it.
    labels: Mapped[Labels] = mapped_column(default_factory=dict)
    sandbox_id: Mapped[str | None] = mapped_column(default=None)
    # The operation on many sandboxes that this is a part of, and that ends with its last part.
    parent_id: Mapped[str | None] = mapped_column(default=None)
    child_ids: Mapped[list[str]] = mapped_column(default_factory=list)

    # Its place in the sandbox's operation queue, while it is in that queue.
    sequence: Mapped[int | None] = mapped_column(default=None)
    # For a change of policy: the revision that must be in force.
    egress_revision: Mapped[int | None] = mapped_column(default=None)
    # Its order has been issued.
    begun: Mapped[bool] = mapped_column(default=False)
    build_id: Mapped[str | None] = mapped_column(default=None)
    # The named snapshot that it makes.
    snapshot_id: Mapped[str | None] = mapped_column(default=None)
    # For a rollback: the named snapshot that it goes to.
    rollback_to: Mapped[str | None] = mapped_column(default=None)
    # For a restart: the amounts that it changes.
    size: Mapped[dict[str, int] | None] = mapped_column(default=None)
    # For a suspend or a snapshot: it drops the memory.
    disk_only: Mapped[bool] = mapped_column(default=False, server_default=sa.false())

    create_time: Mapped[float]
    capacity_time: Mapped[float]
    deadline_time: Mapped[float]
    end_time: Mapped[float | None] = mapped_column(default=None, index=True)
    # An `Any`, which may hold a sandbox's environment; or else a `google.rpc.Status`.
    sealed_response: Mapped[bytes | None] = mapped_column(default=None)
    error: Mapped[bytes | None] = mapped_column(default=None)
    # The rest of a large response.
    shared_id: Mapped[str | None] = mapped_column(default=None, index=True)
    shared: Mapped[SharedResult | None] = relationship(
        primaryjoin="foreign(Operation.shared_id) == SharedResult.id",
        lazy="immediate",
        viewonly=True,
        init=False,
        repr=False,
    )


class Request(Base, kw_only=True):
    """The first result of a request that carried an id."""

    __tablename__ = "requests"

    project_id: Mapped[str] = mapped_column(primary_key=True)
    subject: Mapped[str] = mapped_column(primary_key=True)
    id: Mapped[str] = mapped_column(primary_key=True)
    # Keyed, since a body may hold a secret that is short enough to guess.
    fingerprint: Mapped[bytes]
    sealed_result: Mapped[bytes]
    create_time: Mapped[float] = mapped_column(index=True)
