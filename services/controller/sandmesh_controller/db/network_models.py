"""The tables of named network policies and secrets."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.base import Base


class Policy(Base, kw_only=True):
    """A named network policy."""

    __tablename__ = "policies"

    project_id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    description: Mapped[str]
    network_policy: Mapped[bytes]
    etag: Mapped[str]
    create_time: Mapped[float]
    update_time: Mapped[float]


class Secret(Base, kw_only=True):
    """A credential that the egress proxy adds to a sandbox's requests."""

    __tablename__ = "secrets"

    project_id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    # A whole `Secret`, so that its hosts cannot be changed apart from its value.
    sealed_secret: Mapped[bytes]


class SecretUse(Base, kw_only=True):
    """Records that a secret is attached to a sandbox, so that a rotation finds its users."""

    __tablename__ = "secret_uses"
    __table_args__ = (sa.Index("secret_uses_by_secret", "project_id", "name"),)

    sandbox_id: Mapped[str] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]
