"""Settings of the guest's assets."""

from pathlib import Path

from pydantic import Field, field_validator

from sandmesh_common.settings.base import StackSettings


class GuestSettings(StackSettings):
    guest_kernel: Path | None = Field(
        None,
        description="A vmlinux or bzImage to boot in place of Debian's, with its drivers built in.",
    )

    @field_validator("guest_kernel", mode="before")
    @classmethod
    def _kernel_path(cls, path: object) -> object:
        if isinstance(path, str | Path):
            return Path(path).expanduser().resolve() if str(path).strip() else None
        return path
