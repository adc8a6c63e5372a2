"""The table of previews."""

from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.models import Base


class Preview(Base, kw_only=True):
    __tablename__ = "previews"

    session_id: Mapped[str] = mapped_column(primary_key=True)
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
