"""Changes a sandbox's size at a restart, and takes the change back if no VM of that size ran.

While the order is outstanding the worker may have either VM, so the larger of each amount is
counted. The sandbox then ends with one size or the other, and neither needs more than was counted.
"""

from sandmesh_common import fields
from sandmesh_common.internal.v1.worker_pb2 import Observation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import sizes
from sandmesh_controller.resources.sizes import Size
from sandmesh_controller.scheduling import capacity, placement, quotas


def begin(tx: Transaction, sandbox: Sandbox, changes: Size) -> None:
    """Admits and counts a new size, or raises with nothing changed.

    A sandbox that has no reservation is left to the placement that follows.
    """
    old = sizes.counted(sandbox)
    if (new := old | changes) == old:
        return
    if new["disk_mib"] < old["disk_mib"]:
        problem = f"must be at least {old['disk_mib']}, since a disk cannot shrink"
        raise fields.invalid("resources.disk_mib", problem)
    needed = {name: max(old[name], new[name]) for name in old} if sandbox.has_vm else new
    quotas.admit_size(tx, sandbox, needed)
    if sandbox.reserved and any(needed[name] > old[name] for name in old):
        placement.check_growth(tx, sandbox, needed)
    sandbox.old_size, sandbox.new_size = old, new
    count_as(tx, sandbox, needed)


def cancel_unless_ordered(tx: Transaction, sandbox: Sandbox) -> None:
    """Takes back a change that no outstanding order can still carry out."""
    if sandbox.old_size and sandbox.new_size and sandbox.order is None:
        _end(tx, sandbox, sandbox.old_size)


def observe(tx: Transaction, sandbox: Sandbox, seen: Observation) -> None:
    """Ends a change, by whether the worker has run the generation that made it."""
    if sandbox.old_size is None:
        return
    if seen.generation >= sandbox.generation and seen.has_run:
        _end(tx, sandbox, sandbox.new_size or sizes.counted(sandbox))
        sandbox.spec_version += 1
        sandbox.update_time = tx.now
    else:
        _end(tx, sandbox, sandbox.old_size)


def presume_done(tx: Transaction, sandbox: Sandbox) -> None:
    """Gives the sandbox of a lost worker its new size, since its disk may have grown.

    `old_size` stays, for `observe` to go back to if that worker returns.
    """
    if sandbox.new_size:
        count_as(tx, sandbox, sandbox.new_size)
        sandbox.new_size = None


def count_as(tx: Transaction, sandbox: Sandbox, size: Size) -> None:
    """Sets what the project's quota and the worker's capacity count of a sandbox."""
    quotas.account_change(tx, sandbox, size)
    capacity.note_load(tx, sandbox)
    if sandbox.reserved and any(size[name] < getattr(sandbox, name) for name in size):
        tx.capacity_changed = True
    sizes.assign(sandbox, size)


def _end(tx: Transaction, sandbox: Sandbox, size: Size) -> None:
    count_as(tx, sandbox, size)
    sandbox.old_size = sandbox.new_size = None
