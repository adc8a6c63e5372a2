"""Puts a sandbox's recorded command to its worker, and gets a final answer."""

from collections.abc import Awaitable
from dataclasses import dataclass, field

from google.rpc import status_pb2

from sandmesh.v1.sandboxes_pb2 import STATE_PENDING, RateLimits
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig
from sandmesh_controller.clients import Peers, answer_of, load_worker
from sandmesh_controller.db import stored_snapshots
from sandmesh_controller.db.models import Command, Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import COMMAND_SECONDS, PROBE_SECONDS, QUERY_SECONDS
from sandmesh_controller.resources import rate_limits, views
from sandmesh_controller.sandboxes.network_policy import egress_config
from sandmesh_controller.sandboxes.state_machine import needs_egress
from sandmesh_controller.workers.observations import Answer


@dataclass(frozen=True)
class Order:
    """All that one call to a worker needs, read in one transaction."""

    sandbox: Sandbox
    worker: ReportRequest
    lease_expire_time: float
    env: dict[str, str] | None = None
    egress: EgressConfig | None = None
    # Of the one snapshot that the command reads or makes, if the worker's store is shared.
    snapshot_key: bytes = field(default=b"", repr=False)
    rate_limits: RateLimits | None = None


def load_command(tx: Transaction, sandbox_id: str) -> Order | None:
    sandbox = tx.sandbox(sandbox_id)
    if sandbox is None or sandbox.command is None:
        return None
    worker = load_worker(tx, sandbox.worker_id)
    key = _snapshot_key(tx, sandbox) if worker[0].store_shared else b""
    if not sandbox.starting:
        return Order(sandbox, *worker, snapshot_key=key)
    env = tx.vault.open_env(sandbox.sealed_env, sandbox.id)
    rates = rate_limits.for_start(sandbox, tx.settings)
    return Order(sandbox, *worker, env, egress_config(tx, sandbox), key, rates)


def _snapshot_key(tx: Transaction, sandbox: Sandbox) -> bytes:
    saving = sandbox.command in (Command.SUSPEND, Command.SNAPSHOT)
    snapshot_id = sandbox.new_snapshot_id if saving else sandbox.snapshot_id
    return stored_snapshots.key_of(tx, snapshot_id) if snapshot_id else b""


def load_egress(tx: Transaction, sandbox_id: str) -> Order | None:
    sandbox = tx.sandbox(sandbox_id)
    if sandbox is None or not needs_egress(sandbox):
        return None
    return Order(sandbox, *load_worker(tx, sandbox.worker_id), egress=egress_config(tx, sandbox))


def load_hosting(tx: Transaction, sandbox: Sandbox) -> Order:
    worker = load_worker(tx, sandbox.worker_id)
    return Order(sandbox, *worker, snapshot_key=_snapshot_key(tx, sandbox))


async def send_command(peers: Peers, order: Order) -> Answer:
    """Raises `ServiceError` while the outcome is unknown, and the command must be repeated."""
    if order.sandbox.command is Command.PROBE:
        return await _probe(peers, order)
    try:
        return await _call(peers, order)
    except ServiceError as error:
        if error.reason is Reason.UNAVAILABLE or order.sandbox.command is Command.DELETE:
            raise
        return Answer(await _observation(peers, order), error=error)


async def send_egress(peers: Peers, order: Order) -> worker_pb2.Observation:
    request = worker_pb2.ApplyEgressRequest(sandbox_id=order.sandbox.id, egress=order.egress)
    return await answer_of(peers.worker(order.worker).ApplyEgress(request, timeout=QUERY_SECONDS))


async def send_hosting(peers: Peers, order: Order) -> worker_pb2.Observation:
    sandbox = order.sandbox
    request = worker_pb2.HostSandboxRequest(
        fence=worker_pb2.Fence(sandbox_id=sandbox.id, generation=sandbox.generation),
        snapshot_id=sandbox.snapshot_id or "",
        snapshot_key=order.snapshot_key,
    )
    return await answer_of(peers.worker(order.worker).HostSandbox(request, timeout=QUERY_SECONDS))


async def _probe(peers: Peers, order: Order) -> Answer:
    request = worker_pb2.GetObservationRequest(sandbox_id=order.sandbox.id)
    observe = peers.worker(order.worker).GetObservation
    try:
        await answer_of(observe(request, timeout=PROBE_SECONDS, wait_for_ready=True))
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            return Answer(error=error)
    return Answer()


async def _call(peers: Peers, order: Order) -> Answer:
    sandbox, worker = order.sandbox, peers.worker(order.worker)
    # A start that the worker refused has used up a generation, but the VM is of the one before.
    # A stop is for any VM, and must also shut out a start that is still on its way.
    newest = sandbox.starting or sandbox.command is Command.STOP
    generation = sandbox.generation if newest else sandbox.observed_generation
    fence = worker_pb2.Fence(
        sandbox_id=sandbox.id, generation=generation, sequence=sandbox.command_sequence
    )
    snapshot_id = sandbox.new_snapshot_id or ""
    call: Awaitable[worker_pb2.Observation]
    match sandbox.command:
        case Command.START | Command.RESTART:
            call = worker.StartSandbox(_start(order, fence), timeout=COMMAND_SECONDS)
        case Command.PAUSE:
            pause = worker_pb2.PauseSandboxRequest(fence=fence)
            call = worker.PauseSandbox(pause, timeout=COMMAND_SECONDS)
        case Command.RESUME:
            resume = worker_pb2.ResumeSandboxRequest(fence=fence)
            call = worker.ResumeSandbox(resume, timeout=COMMAND_SECONDS)
        case Command.SUSPEND:
            suspend = worker_pb2.SuspendSandboxRequest(
                fence=fence, snapshot_id=snapshot_id, snapshot_key=order.snapshot_key
            )
            call = worker.SuspendSandbox(suspend, timeout=COMMAND_SECONDS)
        case Command.STOP:
            failure = status_pb2.Status.FromString(sandbox.failure or b"")
            stop = worker_pb2.StopSandboxRequest(fence=fence, failure=failure)
            call = worker.StopSandbox(stop, timeout=COMMAND_SECONDS)
        case Command.SNAPSHOT:
            take = worker_pb2.SnapshotSandboxRequest(
                fence=fence, snapshot_id=snapshot_id, snapshot_key=order.snapshot_key
            )
            kept = await answer_of(worker.SnapshotSandbox(take, timeout=COMMAND_SECONDS))
            # Whatever the worker says, since whoever starts this snapshot is sent its key.
            kept.id = snapshot_id
            return Answer(snapshot=kept)
        case Command.DELETE:
            delete = worker_pb2.DeleteSandboxRequest(sandbox_id=sandbox.id)
            await answer_of(worker.DeleteSandbox(delete, timeout=COMMAND_SECONDS))
            return Answer()
        case _:
            return Answer(await _observation(peers, order))
    seen = await answer_of(call)
    if sandbox.starting and seen.state == STATE_PENDING:
        raise ServiceError(Reason.UNAVAILABLE, "the sandbox is still starting")
    return Answer(seen)


def _start(order: Order, fence: worker_pb2.Fence) -> worker_pb2.StartSandboxRequest:
    sandbox = order.sandbox
    request = worker_pb2.StartSandboxRequest(
        fence=fence,
        lease_expire_time=views.timestamp(order.lease_expire_time),
        template_digest=sandbox.template_digest,
        resources=views.resources(sandbox),
        env=order.env,
        egress=order.egress,
        arrival_generation=sandbox.arrival_generation,
        offline=sandbox.offline,
        rate_limits=order.rate_limits,
    )
    if sandbox.snapshot_id and order.snapshot_key:
        request.snapshot_keys[sandbox.snapshot_id] = order.snapshot_key
    if sandbox.command is Command.RESTART:
        request.restart.snapshot_id = sandbox.snapshot_id or ""
    elif sandbox.snapshot_id:
        request.snapshot_id, request.cold = sandbox.snapshot_id, sandbox.boots_cold
    return request


async def _observation(peers: Peers, order: Order) -> worker_pb2.Observation | None:
    request = worker_pb2.GetObservationRequest(sandbox_id=order.sandbox.id)
    try:
        worker = peers.worker(order.worker)
        return await answer_of(worker.GetObservation(request, timeout=QUERY_SECONDS))
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            raise
        return None
