"""Has workers boot a built-in template whose disk they have, so that no create waits for that.

Each boot is a build of the template on one worker, which finds the disk already made.
"""

import asyncio

from sandmesh.v1.templates_pb2 import PrepareTemplateRequest
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller.api.first_use import build_and_wait, deadline_of
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.scheduling.capacity import load_capacities
from sandmesh_controller.templates.first_use import UnbuiltError

_NO_ROOM = (Reason.NO_CAPACITY, Reason.DISK_FULL, Reason.NO_SUITABLE_WORKER)


async def boot_on_workers(
    db: TransactionRunner, caller: Principal, request: PrepareTemplateRequest, digest: str
) -> None:
    """Waits for the boots, which run at once. It does nothing for a project's own template.

    A worker without room takes no create either, so that is an error only if none has room.
    """
    deadline = deadline_of(request)
    request.ClearField("wait")
    holders = [
        (worker, template.name)
        for worker in await db.read(load_capacities)
        for template in worker.report.templates
        if template.digest == digest and not (worker.cordoned or worker.problem)
    ]

    async def boot(worker_id: str, name: str) -> ServiceError | None:
        wanted = UnbuiltError(name, worker_id=worker_id)
        try:
            await build_and_wait(db, caller, request, wanted, deadline)
        except ServiceError as error:
            return error
        return None

    boots = [
        boot(worker.id, name)
        for worker, name in holders
        if name in worker.report.unbooted_templates
    ]
    errors = [error for error in await asyncio.gather(*boots) if error]
    if blocking := [error for error in errors if error.reason not in _NO_ROOM]:
        # A failure comes first, since a repeat of the request might try that boot again.
        raise min(blocking, key=lambda error: error.reason is Reason.TEMPLATE_BUILDING)
    if errors and len(errors) == len(holders):
        raise errors[0]
