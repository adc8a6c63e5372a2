"""Runs a request that may need a template to be built first, and waits for that build.

If the request's `wait` ends first, the answer is `TEMPLATE_BUILDING`. A repeat finds the same
build, so it gets that build's error instead of starting another.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import Any, TypeVar

from sandmesh.v1.templates_pb2 import PrepareTemplateRequest
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller.api import idempotency
from sandmesh_controller.builds import queue
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.template_models import Build
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import MAX_WAIT_SECONDS
from sandmesh_controller.resources import views
from sandmesh_controller.templates import limits
from sandmesh_controller.templates.first_use import UnbuiltError

T = TypeVar("T")


async def building_first(
    db: TransactionRunner,
    caller: Principal,
    request: Any,
    attempt: Callable[[Collection[str]], Awaitable[T]],
) -> T:
    """Calls `attempt`, with the names that were built for it, until it lacks no template."""
    loop = asyncio.get_running_loop()
    deadline = deadline_of(request)
    built: set[str] = set()
    while True:
        try:
            return await attempt(built)
        except UnbuiltError as wanted:
            if wanted.name in built:
                raise _gone(wanted) from None
            request.ClearField("wait")
            await build_and_wait(db, caller, request, wanted, deadline)
            built.add(wanted.name)
        request.wait.CopyFrom(views.duration(max(0.0, deadline - loop.time())))


def deadline_of(request: Any) -> float:
    """When the request's `wait` ends, by the event loop's clock."""
    seconds = fields.seconds(request.wait, 0, MAX_WAIT_SECONDS, "wait")
    return asyncio.get_running_loop().time() + seconds


async def build_and_wait(
    db: TransactionRunner, caller: Principal, request: Any, wanted: UnbuiltError, deadline: float
) -> None:
    """Starts or joins a build. The request must have no `wait`, which differs in a repeat."""
    body = request.SerializeToString(deterministic=True)
    key = db.vault.fingerprint(f"{wanted.name}{wanted.worker_id}\0".encode() + body).hex()
    memo = PrepareTemplateRequest(request_id=f"build-{key}")

    def join(tx: Transaction) -> Build:
        found = idempotency.once(
            tx, caller, memo, lambda: queue.join(tx, caller, wanted).id.encode()
        )
        build = tx.sql.get_one(Build, found.decode())
        # Without a request id, only its time tells a repeat from a new request.
        if not request.request_id and (build.end_time or tx.now) < tx.now - limits.REPEAT_SECONDS:
            forget(tx)
            return join(tx)
        return build

    def forget(tx: Transaction) -> None:
        idempotency.forget(tx, caller, memo.request_id)

    build = await db.write(join, lock_key=caller.project_id)
    operation = await _wait(db, build.operation_id, deadline)
    if operation.end_time is None:
        raise ServiceError(
            Reason.TEMPLATE_BUILDING,
            f"the template {wanted.name} is being built, as {build.id}; repeat this request",
            metadata={"build_id": build.id, "template": wanted.name},
        )
    if not request.request_id:
        await db.write(forget, lock_key=caller.project_id, allow_on_full_disk=True)
    if operation.error:
        error = views.stored_error(operation.error)
        error.metadata = {"build_id": build.id, "template": wanted.name}
        raise error


async def _wait(db: TransactionRunner, operation_id: str, deadline: float) -> Operation:
    loop = asyncio.get_running_loop()
    with db.signals.listen(operation_id) as changes:
        while True:
            operation = await db.read(lambda tx: tx.sql.get_one(Operation, operation_id))
            if operation.end_time is not None or (left := deadline - loop.time()) <= 0:
                return operation
            await changes.wait(left)


def _gone(wanted: UnbuiltError) -> ServiceError:
    if wanted.image:
        return ServiceError(Reason.OPERATION_ABORTED, f"the template {wanted.name} was deleted")
    message = f"the template {wanted.name} is built, and no worker reports it yet; try again"
    return ServiceError(Reason.UNAVAILABLE, message)
