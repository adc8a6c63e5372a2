"""A sandbox's rate limits. The setting of each one's name is its default and its ceiling."""

from sandmesh.v1.sandboxes_pb2 import RateLimits
from sandmesh_common import fields
from sandmesh_common.settings import PREFIX
from sandmesh_common.settings.rates import RateLimitSettings
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.limits import LEAST_RATES


def checked(asked: RateLimits, settings: RateLimitSettings) -> bytes | None:
    """Checks the limits, and returns them as they are stored, or `None` if none was given."""
    for given, rate in asked.ListFields():
        name, field = given.name, f"sandbox.rate_limits.{given.name}"
        if rate > (most := getattr(settings, name)):
            problem = f"may be at most {most}, the setting {PREFIX}{name.upper()}, not {rate}"
            raise fields.too_large(field, problem)
        fields.check_range(rate, LEAST_RATES[name], most, field)
    return asked.SerializeToString() or None


def for_start(sandbox: Sandbox, settings: RateLimitSettings) -> RateLimits:
    """The limits for a new VM, all set. A setting that was lowered caps the sandbox's own."""
    own = RateLimits.FromString(sandbox.rate_limits or b"")
    most = {name: getattr(settings, name) for name in LEAST_RATES}
    return RateLimits(**{name: min(getattr(own, name) or top, top) for name, top in most.items()})


def in_force(sandbox: Sandbox, settings: RateLimitSettings) -> RateLimits:
    """The limits that apply now. A VM keeps those of its start, whatever the settings become."""
    if sandbox.has_vm:
        return RateLimits.FromString(sandbox.vm_rate_limits or b"")
    return for_start(sandbox, settings)
