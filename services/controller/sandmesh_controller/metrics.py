"""The controller's metrics. The gauges come from the database, so all replicas agree."""

from collections.abc import Iterable

import sqlalchemy as sa
from prometheus_client import Counter, Histogram
from prometheus_client.core import Metric

from sandmesh_common.telemetry.metrics import SECONDS_BUCKETS, gauges
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import views
from sandmesh_controller.scheduling.capacity import fleet_use

_OPERATIONS = Counter("sandmesh_operations", "Operations that have ended.", ["verb", "reason"])
_SECONDS = Histogram(
    "sandmesh_operation_seconds",
    "How long those that succeeded took.",
    ["verb"],
    buckets=SECONDS_BUCKETS,
)
_BY_STATE = sa.select(Sandbox.state, sa.func.count()).group_by(Sandbox.state)
# Each with the field of `Capacity` that it shows, and that field's unit.
_AMOUNTS = {"memory_bytes": ("memory_mib", 1 << 20), "vcpus": ("vcpus", 1), "vms": ("sandboxes", 1)}


def count_ended(operations: Iterable[Operation], now: float) -> None:
    """Counts ended operations. Call it after the commit, since a transaction may be retried."""
    for operation in operations:
        reason = views.stored_error(operation.error).reason.name if operation.error else "OK"
        _OPERATIONS.labels(operation.verb.value, reason).inc()
        if not operation.error:
            _SECONDS.labels(operation.verb.value).observe(now - operation.create_time)


def read_fleet(tx: Transaction) -> list[Metric]:
    """Reads the gauges of sandboxes, workers and capacity."""
    use = fleet_use(tx)
    counts = {row[0]: row[1] for row in tx.sql.execute(_BY_STATE)}
    states = {state.value: counts.get(state, 0) for state in State if state is not State.DELETED}
    kinds = {"capacity": use.capacity, "reserved": use.allocated, "waiting": use.waiting}
    return [
        gauges("sandmesh_sandboxes", "Sandboxes of all projects.", "state", states),
        gauges("sandmesh_workers", "Workers that have registered.", "state", use.workers),
        *(
            gauges(
                f"sandmesh_fleet_{name}",
                "What open workers offer, what is taken of it, and what waits for room.",
                "kind",
                {kind: getattr(amounts, field) * unit for kind, amounts in kinds.items()},
            )
            for name, (field, unit) in _AMOUNTS.items()
        ),
    ]
