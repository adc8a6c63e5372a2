"""Serves `SessionService`."""

import contextlib

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import sessions_pb2 as pb
from sandmesh.v1.permissions_pb2 import (
    SESSION_KIND_FILES,
    SESSION_KIND_PORT,
    SESSION_KIND_PROCESS,
    SESSION_KIND_SANDBOX,
)
from sandmesh.v1.sessions_pb2_grpc import SessionServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api
from sandmesh_controller.api.idempotency import once
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.session_models import Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import attachments, sessions


class SessionApi(Api, SessionServiceServicer):
    """Opens, renews and revokes sessions."""

    async def CreateSession(self, request: pb.CreateSessionRequest, context: Context) -> pb.Session:
        caller = access.caller_of(context)
        kind = _kind_of(request)
        if request.process_id:
            await self._get_process(caller, request.sandbox_id, request.process_id)

        def record(tx: Transaction) -> Attachment:
            def first_time() -> bytes:
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                target = (request.process_id, request.port)
                return sessions.open_session(tx, caller, sandbox, kind, *target).id.encode()

            if request.shared:
                # Safe to repeat as it is, so its request id is not kept.
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                session = sessions.open_shared(tx, caller, sandbox)
            else:
                session = find_session(tx, caller, once(tx, caller, request, first_time).decode())
            return attachments.describe(tx, caller, sessions.note_token(tx, caller, session))

        attachment = await self._db.write(record, lock_key=caller.project_id)
        return await self._issue(attachment)

    async def RenewSession(self, request: pb.RenewSessionRequest, context: Context) -> pb.Session:
        caller = access.caller_of(context)

        def renew(tx: Transaction) -> Attachment:
            # A repeat gets a fresh token too, since the first may have expired.
            if project_limit.has_room(tx, caller.project_id):
                once(tx, caller, request, bytes)
            session = find_session(tx, caller, request.session_id)
            return attachments.describe(tx, caller, sessions.note_token(tx, caller, session))

        attachment = await self._db.write(renew, durable=False, lock_key=caller.project_id)
        return await self._issue(attachment)

    async def DeleteSession(self, request: pb.DeleteSessionRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def revoke(tx: Transaction) -> str:
            if project_limit.has_room(tx, caller.project_id):
                once(tx, caller, request, bytes)
            session = find_session(tx, caller, request.session_id, even_revoked=True)
            if not session.revoked:
                session.revoked = session.revoke_due = True
            return session.sandbox_id

        sandbox_id = await self._db.write(
            revoke, allow_on_full_disk=True, lock_key=caller.project_id
        )
        # If this fails, the timers finish it.
        await attachments.send_revocations(
            self._db, self._clients, sandbox_id, lock_key=caller.project_id
        )
        return Empty()


def find_session(
    tx: Transaction, caller: Principal, session_id: str, *, even_revoked: bool = False
) -> Session:
    """Finds a session whose sandbox the caller sees."""
    session = tx.sql.get(Session, session_id)
    if session is not None and (even_revoked or not session.revoked):
        with contextlib.suppress(ServiceError):
            access.find_sandbox(tx, caller, session.sandbox_id)
            return session
    raise access.not_found("session", session_id, "session_id")


def _kind_of(request: pb.CreateSessionRequest) -> int:
    if request.sandbox:
        return SESSION_KIND_SANDBOX
    if request.shared:
        raise fields.invalid("shared", "needs `sandbox`")
    if request.HasField("port"):
        fields.check_range(request.port, 1, limits.MAX_PORT, "port")
        return SESSION_KIND_PORT
    if request.files:
        return SESSION_KIND_FILES
    if not request.process_id:
        raise fields.invalid(
            "process_id", "is required, unless `sandbox`, `files` or `port` is set"
        )
    return SESSION_KIND_PROCESS
