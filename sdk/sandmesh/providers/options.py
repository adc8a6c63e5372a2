"""What a user may set for a task's sandboxes, in either harness."""

from pydantic import BaseModel, ConfigDict, Field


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
    fork: bool | None = Field(
        default=None, description="Unless it is false, the services start once for all samples."
    )
    expiry_seconds: int | None = Field(
        default=None,
        ge=10,
        description="How long sandboxes outlive a harness that is killed.",
    )
