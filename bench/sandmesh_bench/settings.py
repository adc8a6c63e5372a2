"""The settings of a benchmark's temporary stack."""

from sandmesh_bench.plan import Plan
from sandmesh_checks.harness.failure import expect
from sandmesh_common.settings import PREFIX, load_settings
from sandmesh_worker import limits

# The host's settings that affect speed. Others may name its real stack's ports, database or store.
_ADOPTED = ("cache", "driver", "firecracker", "jailer", "qemu", "guest_kernel", "pool_size")
# Extra capacity, for the sandboxes that a row needs beside those that it counts.
_MARGIN = 8


def host_settings() -> dict[str, str]:
    settings = load_settings()
    expect(
        any((settings.cache / "guest").glob("base-*")),
        f"{settings.cache} has no guest yet, and `bench` downloads nothing;"
        " run `sudo sandmesh up` once first",
    )
    values = {name: getattr(settings, name) for name in _ADOPTED}
    values["pool_size"] = max(1, settings.pool_size)
    return {PREFIX + name.upper(): str(value) for name, value in values.items() if value}


def capacity_for(plan: Plan) -> dict[str, str]:
    """Settings that give the worker capacity for the largest row and the pool.

    They overcommit, since idle guests touch little of their memory.
    """
    most = min(plan.sandboxes + load_settings().pool_size + _MARGIN, 1000)
    return {
        "SANDMESH_WORKER_SANDBOXES": str(most),
        "SANDMESH_WORKER_VCPUS": str(most),
        "SANDMESH_WORKER_MEMORY_MIB": str((most + _MARGIN) * limits.DEFAULT_MEMORY_MIB),
    }
