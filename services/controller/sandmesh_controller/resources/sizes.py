"""The sizes of sandboxes and builds: their bounds, and where a missing amount comes from."""

from sandmesh.v1.sandboxes_pb2 import Resources
from sandmesh.v1.templates_pb2 import Template
from sandmesh_common import fields
from sandmesh_controller import limits
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot

# Amounts by their names in `Resources`. `inherited | given` completes a partial one.
Size = dict[str, int]

_BOUNDS = {"vcpus": limits.VCPUS, "memory_mib": limits.MEMORY_MIB, "disk_mib": limits.DISK_MIB}
DEFAULT: Size = {name: default for name, (_, default, _) in _BOUNDS.items()}


def given(resources: Resources) -> Size:
    return {field.name: amount for field, amount in resources.ListFields()}


def checked(resources: Resources, field: str) -> Size:
    """Checks the amounts that were given, and returns only those."""
    size = given(resources)
    for name, amount in size.items():
        least, _, most = _BOUNDS[name]
        fields.check_range(amount, least, most, f"{field}.{name}")
    return size


def counted(row: Sandbox | Snapshot) -> Size:
    return {name: getattr(row, name) for name in _BOUNDS}


def of_row(row: Sandbox | Snapshot) -> Size:
    """Its size. A sandbox has its old one until a restart with a new one has succeeded."""
    if isinstance(row, Sandbox) and row.old_size and row.new_size:
        return row.old_size
    return counted(row)


def assign(row: Sandbox | Snapshot, size: Size) -> None:
    for name, amount in size.items():
        setattr(row, name, amount)


def of_template(template: Template) -> Size:
    """A template's default size. One from before 0.5.0 records none, and has the platform's."""
    return DEFAULT | given(template.resources)


def with_size(template: Template) -> Template:
    """A copy of the template that shows its whole default size."""
    shown = Template(resources=Resources(**DEFAULT))
    shown.MergeFrom(template)
    return shown
