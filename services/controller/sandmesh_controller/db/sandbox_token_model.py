"""The table of sandbox tokens. A token is derived and not stored: this says which were issued."""

from sqlalchemy.orm import Mapped, mapped_column

from sandmesh_controller.db.models import Base


class SandboxToken(Base, kw_only=True):
    __tablename__ = "sandbox_tokens"

    sandbox_id: Mapped[str] = mapped_column(primary_key=True)
    api_key_id: Mapped[str] = mapped_column(primary_key=True)
    issue_time: Mapped[float] = mapped_column(index=True)
