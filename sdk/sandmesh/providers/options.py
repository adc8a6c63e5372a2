"""What a user may set for a task's sandboxes, in either harness."""

from pydantic import BaseModel, ConfigDict, Field

from sandmesh.providers import limits


class Options(BaseModel):
    """Each field that is set wins over the task's own files."""

    model_config = ConfigDict(extra="forbid")

    vcpus: int | None = Field(default=None, gt=0, description="The VM's processors.")
    memory_mib: int | None = Field(default=None, gt=0, description="The VM's memory.")
    disk_mib: int | None = Field(default=None, gt=0, description="The VM's writable disk.")
    build_allow: tuple[str, ...] | None = Field(
        default=None,
        description="Network rules for builds and Docker's pulls; by default, any public host.",
    )
    fork: bool = Field(
        default=True, description="Starts the services once, and forks them for each sample."
    )
    expiry_seconds: int = Field(
        default=limits.DEFAULT_EXPIRY_SECONDS,
        ge=10,
        description="How long sandboxes outlive a harness that is killed.",
    )
