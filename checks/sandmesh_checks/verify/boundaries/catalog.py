"""Which checks each boundary has."""

from sandmesh_checks.verify.boundaries import (
    authority,
    lifecycle,
    machine,
    named_sites,
    network,
    services,
    vm,
    vmm,
)
from sandmesh_checks.verify.subject import Check

# Boundaries that are the same on every worker, and so are checked once.
WITHOUT_WORKER = ("authority",)


def boundaries(*, deployed: bool) -> dict[str, list[Check]]:
    by_name = {check.name: check for check in named_sites.CHECKS} if deployed else {}
    return {
        "vm": [*vm.CHECKS, *machine.CHECKS, *vmm.CHECKS],
        "network": [by_name.get(check.name, check) for check in network.CHECKS],
        "authority": [*authority.CHECKS, *services.CHECKS],
        "lifecycle": lifecycle.CHECKS,
    }


def names() -> list[str]:
    """The name of every boundary and check."""
    every = boundaries(deployed=False)
    return [*every, *(check.name for checks in every.values() for check in checks)]
