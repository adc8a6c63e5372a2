"""Asks workers for sandboxes' stays. A worker that does not answer leaves a gap, and no error."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

import sqlalchemy as sa
import structlog

from sandmesh.v1.processes_pb2 import ListProcessesRequest, Process
from sandmesh_common import stays
from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_common.internal.v1.egress_pb2 import ReadEgressLogRequest
from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_common.paging import MAX_PAGE_SIZE
from sandmesh_controller import limits
from sandmesh_controller.clients import Clients, answer_of, with_retries
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import WorkerInfo, load_worker_and_lease
from sandmesh_controller.sandbox_reports import storing

log = structlog.get_logger()

# The first `ReportRequest.protocol` of workers that record stays.
RECORDS_STAYS = 4


def live_worker(tx: Transaction, worker_id: str | None) -> WorkerInfo | None:
    """The worker, unless its lease has lapsed."""
    if worker_id is None:
        return None
    worker, lease_expire_time = load_worker_and_lease(tx, worker_id)
    return worker if lease_expire_time > tx.now else None


async def fetch(clients: Clients, worker: WorkerInfo, sandbox: Sandbox) -> Stay | None:
    """Fetches a live sandbox's stay."""
    if worker.protocol < RECORDS_STAYS:
        return await salvage(clients, worker, sandbox)
    request = worker_pb2.GetStayRequest(sandbox_id=sandbox.id)
    with suppress(ServiceError, TimeoutError):
        # With all of it stored, a worker that is restarting is not worth waiting for.
        seconds = limits.STAY_SECONDS if sandbox.report_is_stored else limits.RESTART_SECONDS
        async with asyncio.timeout(seconds):
            return await with_retries(clients.worker(worker).GetStay, request)
    return None


async def salvage(clients: Clients, worker: WorkerInfo, sandbox: Sandbox) -> Stay | None:
    """Makes a stay of what a worker of an earlier release can tell."""
    stub, stay = clients.worker(worker), None
    with suppress(ServiceError, TimeoutError):
        async with asyncio.timeout(limits.STAY_SECONDS):
            request = ListProcessesRequest(sandbox_id=sandbox.id, page_size=MAX_PAGE_SIZE)
            processes: list[Process] = []
            while not processes or request.page_token:
                page = await answer_of(stub.ListProcesses(request))
                processes += page.processes
                request.page_token = page.next_page_token
                if not page.processes:
                    break
            stay = Stay(
                first_generation=sandbox.arrival_generation,
                commands=stays.salvage(processes, sandbox.id),
                gaps=[stays.EARLIER_RELEASE],
                lacks_network=True,
            )
            stay.usage.commands = len(stay.commands)
            measure = worker_pb2.GetUsageRequest(sandbox_id=sandbox.id)
            usage = await answer_of(stub.GetUsage(measure))
            stay.usage.cpu_seconds = usage.cpu_time.ToNanoseconds() / 1e9
            stay.usage.peak_memory_bytes = usage.memory_bytes
            read = await answer_of(stub.ReadEgressLog(ReadEgressLogRequest(sandbox_id=sandbox.id)))
            for entry in read.entries:
                # Nothing here can mask it.
                entry.ClearField("path")
            stay.network.extend(read.entries)
            stay.network_entries, stay.lacks_network = len(read.entries) + read.dropped, False
    return stay


async def delete(
    clients: Clients, worker: WorkerInfo, sandbox: Sandbox, order: worker_pb2.DeleteSandboxRequest
) -> Stay | None:
    """Sends the order to delete a sandbox, and returns its last stay."""
    # A delete can overtake the start that would bring it. Then no stay is missing.
    salvaged = Stay() if sandbox.observed_generation < sandbox.arrival_generation else None
    if worker.protocol < RECORDS_STAYS:
        salvaged = await salvage(clients, worker, sandbox) or Stay(gaps=[stays.EARLIER_RELEASE])
    call = clients.worker(worker).DeleteSandbox(order, timeout=limits.ORDER_SECONDS)
    answer = await answer_of(call)
    return answer.stay if answer.HasField("stay") else salvaged


async def store(
    db: TransactionRunner, work: Callable[[Transaction], None], *, lock_key: str, durable: bool
) -> None:
    """Stores a stay in a write of its own, so that no failure of that can hold up an order."""
    try:
        await db.write(work, durable=durable, lock_key=lock_key)
    except ServiceError as error:
        log.warning("cannot store a sandbox's report yet", why=error.message)
    except Exception:
        log.exception("storing a sandbox's report failed unexpectedly")


async def refresh_usage(
    db: TransactionRunner, clients: Clients, *conditions: sa.ColumnElement[bool]
) -> None:
    """Brings the stored usage of the matching sandboxes that are not suspended up to date."""
    awake = Sandbox.state.in_([State.RUNNING, State.PAUSED, State.FAILED])

    def find(tx: Transaction) -> list[tuple[WorkerInfo, list[str]]]:
        by_worker = defaultdict(list)
        for row in tx.rows(sa.select(Sandbox.id, Sandbox.worker_id).where(awake, *conditions)):
            by_worker[row.worker_id].append(row.id)
        found = ((live_worker(tx, worker_id), ids) for worker_id, ids in by_worker.items())
        return [(each, ids) for each, ids in found if each and each.protocol >= RECORDS_STAYS]

    async def refresh(worker: WorkerInfo, ids: list[str]) -> None:
        request = worker_pb2.ListStaysRequest(sandbox_ids=ids)
        with suppress(ServiceError):
            call = clients.worker(worker).ListStays(request, timeout=limits.STAY_SECONDS)
            listed = await answer_of(call)
            await db.write(
                lambda tx: storing.store_usage(tx, worker.id, listed.stays),
                durable=False,
                lock_key=worker.id,
            )

    await asyncio.gather(*(refresh(*each) for each in await db.read(find)))
