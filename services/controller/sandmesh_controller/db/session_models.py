"""The tables of what grants access to a sandbox: sessions, previews and sandbox tokens."""

import sqlalchemy as sa
from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.base import Base, Labels


class Session(Base, kw_only=True):
    """The right to use a sandbox, or one process, the files or one port of it."""

    __tablename__ = "sessions"

    id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str]
    sandbox_id: Mapped[str] = mapped_column(index=True)
    # A `SessionKind`.
    kind: Mapped[int]
    process_id: Mapped[str]
    token_time: Mapped[float] = mapped_column(index=True)
    # Set before the token service is told, and `revoke_due` is cleared once it has been.
    revoked: Mapped[bool] = mapped_column(default=False)
    revoke_due: Mapped[bool] = mapped_column(default=False, index=True)
    port: Mapped[int] = mapped_column(default=0, server_default="0")
    # The API key or login whose shared sandbox session this is. Empty for any other.
    shared_by: Mapped[str] = mapped_column(default="", server_default="")
    # The labels that limit the keys which got its tokens. It ends if the sandbox loses one.
    needed_labels: Mapped[Labels] = mapped_column(default_factory=dict, server_default="{}")


class Preview(Base, kw_only=True):
    """The host name and the browser's credentials of a port session."""

    __tablename__ = "previews"

    session_id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(server_default="")
    # The first label of its host name.
    label: Mapped[str] = mapped_column(index=True, unique=True)
    public: Mapped[bool]
    # Of the principal that made it.
    subject: Mapped[str]
    credential_id: Mapped[str]
    # Redeeming the ticket empties the first of these and fills the second.
    ticket_hash: Mapped[bytes]
    cookie_hash: Mapped[bytes] = mapped_column(default=b"")
    expire_time: Mapped[float] = mapped_column(index=True)


class SandboxToken(Base, kw_only=True):
    """Records that a sandbox token was issued. The token is derived, and not stored."""

    __tablename__ = "sandbox_tokens"

    sandbox_id: Mapped[str] = mapped_column(primary_key=True)
    api_key_id: Mapped[str] = mapped_column(primary_key=True)
    project_id: Mapped[str] = mapped_column(server_default="")
    issue_time: Mapped[float] = mapped_column(index=True)
    # The key has opened the sandbox's ports to anyone.
    public_ports: Mapped[bool] = mapped_column(default=False, server_default=sa.false())
