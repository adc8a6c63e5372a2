"""Settings of the checks that a host must pass."""

from pydantic import Field

from sandmesh_common.settings.base import StackSettings


class HostSettings(StackSettings):
    allow_vulnerable_kernel: bool = Field(
        False,
        description="Whether to run VMs with KVM on a kernel that certainly has a known "
        "[guest-to-host flaw](host.md#kernel-flaws).",
    )
