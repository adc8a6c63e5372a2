"""Finds the template that a request names, or says which build must come first."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sandmesh.v1.sandboxes_pb2 import ImagePull
from sandmesh.v1.templates_pb2 import Template
from sandmesh_common import fields
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.templates import catalog, limits, names
from sandmesh_controller.templates.built_in import Found


@dataclass(eq=False)
class UnbuiltError(Exception):
    """A request needs a template that is built on first use. Its transaction is rolled back."""

    name: str
    # The full reference. Empty for a built-in template.
    image: str = ""
    pull: ImagePull = field(default_factory=ImagePull, repr=False)
    # What the sandbox asks of the worker, which without a bucket must also be the builder.
    worker_id: str = ""
    kvm: bool = False
    capacity_seconds: float = 0.0


def checked_image(image: str, pull: ImagePull, prefix: str) -> str:
    """Returns an image's full reference, or empty if there is none."""
    if not image:
        if pull.ByteSize():
            raise fields.invalid(f"{prefix}pull", "needs an image")
        return ""
    if ":" in pull.username or (pull.password and not pull.username):
        problem = "is required with a password, and must have no ':'"
        raise fields.invalid(f"{prefix}pull.username", problem)
    for name in ("username", "password"):
        text = getattr(pull, name)
        fields.check_size(text, limits.MAX_LOGIN_LENGTH, "characters", f"{prefix}pull.{name}")
    try:
        return str(parse_reference(image))
    except ValueError as error:
        raise fields.invalid(f"{prefix}image", f"is not valid: {error}") from None


def find_image(
    tx: Transaction, project_id: str, image: str, pull: ImagePull, just_built: Collection[str]
) -> Found:
    """The project's template of an image. It has no digest if it must be built, or refreshed."""
    name = names.plain_name(image)
    found = catalog.look_up(tx, project_id, name)
    if found is None or (pull.refresh and name not in just_built):
        return Found(Template(name=name))
    return found
