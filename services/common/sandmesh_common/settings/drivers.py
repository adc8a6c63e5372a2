"""Settings of the VM drivers."""

from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from sandmesh_common.settings.base import StackSettings


class DriverSettings(StackSettings):
    driver: Literal["auto", "firecracker", "qemu"] = Field(
        "auto", description="The VMM. `auto` is Firecracker on a host with KVM, and else QEMU."
    )
    firecracker: Path | None = Field(
        None,
        description="The Firecracker binary. Unset: the pinned release, or a newer one on PATH.",
    )
    jailer: Path | None = Field(
        None, description="Firecracker's jailer. Unset: beside Firecracker, else from PATH."
    )
    firecracker_releases: str = Field(
        "https://github.com/firecracker-microvm/firecracker/releases/download",
        pattern=r"^(?i:https?)://\S+$",
        description="Where the pinned Firecracker release is downloaded from.",
    )
    qemu: Path | None = Field(None, description="The QEMU binary. Unset: from PATH.")
    vm_first_uid: int = Field(
        1_900_000_000,
        ge=1000,
        le=2_000_000_000,
        description="The first of the user and group ids that VMMs run as. No account may use one.",
    )
    vm_uid_count: int = Field(
        1 << 24, ge=1, le=1 << 27, description="How many ids, from `vm_first_uid`, VMMs may use."
    )

    @field_validator("driver", mode="before")
    @classmethod
    def _driver_in_any_case(cls, driver: object) -> object:
        return driver.strip().lower() if isinstance(driver, str) else driver

    @field_validator("firecracker", "jailer", "qemu")
    @classmethod
    def _absolute_program(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()
