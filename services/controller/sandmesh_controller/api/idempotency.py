"""Runs a mutation once for each request id, in the same transaction that remembers its result."""

from collections.abc import Callable
from typing import TypeVar

import sqlalchemy as sa
from google.protobuf.message import Message

from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.operation_models import Operation, Request
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import views
from sandmesh_controller.sandboxes.settling import settle

M = TypeVar("M", bound=Message)

# Every mutation runs these, so they are made once and go round the ORM.
_IS_THE_ONE = (
    (Request.project_id == sa.bindparam("of_project"))
    & (Request.subject == sa.bindparam("of_subject"))
    & (Request.id == sa.bindparam("of_id"))
)
_FIND = sa.select(Request.fingerprint, Request.sealed_result).where(_IS_THE_ONE)
_REMEMBER = sa.insert(Request)
_FORGET = sa.delete(Request).where(_IS_THE_ONE)
_AMEND = sa.update(Request).where(_IS_THE_ONE).values(sealed_result=sa.bindparam("amended"))


def once(tx: Transaction, caller: Principal, request: Message, work: Callable[[], bytes]) -> bytes:
    """Returns the result of `work`, or of the first request with this id. A refusal is not kept."""
    request_id: str = request.request_id  # type: ignore[attr-defined]
    if not request_id:
        return _admitted(tx, caller, work)
    fields.check_text(request_id, fields.MAX_REQUEST_ID_LENGTH, "request_id")
    body = request.SerializeToString(deterministic=True)
    fingerprint = tx.vault.fingerprint(f"{request.DESCRIPTOR.full_name}\0".encode() + body)
    key = _key(caller, request_id)
    owner = "/".join(key.values())
    if first := tx.sql.connection().execute(_FIND, key).first():
        if first.fingerprint != fingerprint:
            raise ServiceError(
                Reason.REQUEST_ID_REUSED,
                f"request_id {fields.quoted(request_id)} was used for a different request",
                field="request_id",
            )
        return tx.vault.open(first.sealed_result, owner)
    result = _admitted(tx, caller, work)
    row = {
        "project_id": caller.project_id,
        "subject": caller.subject,
        "id": request_id,
        "fingerprint": fingerprint,
        "sealed_result": tx.vault.seal(result, owner),
        "create_time": tx.now,
    }
    tx.sql.connection().execute(_REMEMBER, row)
    return result


def _admitted(tx: Transaction, caller: Principal, work: Callable[[], bytes]) -> bytes:
    if not tx.always_admitted:
        project_limit.admit(tx, caller.project_id)
    return work()


def amend(tx: Transaction, caller: Principal, request_id: str, result: bytes) -> None:
    """Changes what `once` gives a repeat, for a request whose work goes on after its commit."""
    key = _key(caller, request_id)
    amended = tx.vault.seal(result, "/".join(key.values()))
    tx.sql.connection().execute(_AMEND, {**key, "amended": amended})


def forget(tx: Transaction, caller: Principal, request_id: str) -> None:
    """Makes `once` take the next request with this id for the first."""
    tx.sql.connection().execute(_FORGET, _key(caller, request_id))


def _key(caller: Principal, request_id: str) -> dict[str, str]:
    return {"of_project": caller.project_id, "of_subject": caller.subject, "of_id": request_id}


async def mutate(
    db: TransactionRunner,
    caller: Principal,
    request: Message,
    response_type: type[M],
    work: Callable[[Transaction], M],
    *,
    allow_on_full_disk: bool = False,
) -> M:
    """Runs a mutation that is complete when it returns, once for each request id."""
    result = await db.write(
        lambda tx: once(tx, caller, request, lambda: work(tx).SerializeToString()),
        allow_on_full_disk=allow_on_full_disk,
        lock_key=caller.project_id,
    )
    return response_type.FromString(result)


def begin_operation(
    tx: Transaction, caller: Principal, request: Message, work: Callable[[Transaction], Operation]
) -> Operation:
    """Opens an operation with `work`, once for each request id.

    An operation that fails at once is rolled back, and its error is raised.
    """
    operation = None

    def begin() -> bytes:
        nonlocal operation
        operation = work(tx)
        settle(tx)
        if operation.error is not None:
            raise views.stored_error(operation.error)
        return operation.id.encode()

    operation_id = once(tx, caller, request, begin).decode()
    return operation or tx.sql.get_one(Operation, operation_id)
