"""Serves `ProcessService`. Processes live on the worker, which also deduplicates their starts."""

import asyncio

import sqlalchemy as sa

from sandmesh._backoff import Backoff
from sandmesh.v1 import processes_pb2 as pb
from sandmesh.v1.permissions_pb2 import SESSION_KIND_PROCESS
from sandmesh.v1.processes_pb2_grpc import ProcessServiceServicer
from sandmesh_common import fields
from sandmesh_common.commands import checked_process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api, none_if_missing
from sandmesh_controller.api.idempotency import once
from sandmesh_controller.api.sessions import find_session
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db.session_models import Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import attachments, readiness, sessions
from sandmesh_controller.workers import locate


class ProcessApi(Api, ProcessServiceServicer):
    """Starts, reads and lists processes for a caller with a management token."""

    async def CreateProcess(
        self, request: pb.CreateProcessRequest, context: Context
    ) -> pb.CreateProcessResponse:
        caller = access.caller_of(context)
        process = checked_process(request.process)

        def record(tx: Transaction) -> Attachment:
            def first_time() -> bytes:
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                # A sandbox that will not run is refused before anything is kept.
                readiness.check(tx, sandbox)
                kind, process_id = SESSION_KIND_PROCESS, new_id("prc")
                return sessions.open_session(tx, caller, sandbox, kind, process_id).id.encode()

            # What 0.1.0 stored here may have a second word.
            session_id = once(tx, caller, request, first_time).decode().split()[0]
            session = sessions.note_token(tx, caller, find_session(tx, caller, session_id))
            return attachments.describe(tx, caller, session)

        # A process does not outlive a power loss, so its session need not wait for the disk.
        attachment = await self._db.write(record, durable=False, lock_key=caller.project_id)
        process.id, process.sandbox_id = attachment.process_id, attachment.sandbox_id
        try:
            # Before the start, so that no process runs whose caller got only an error.
            issued = await self._issue(attachment)
            started = await self._start(caller, process)
        except ServiceError:
            # With a request id, the session is what makes a repeat use the same process id.
            if not request.request_id:
                unused = sa.delete(Session).where(Session.id == attachment.session_id)
                await self._db.write(
                    lambda tx: tx.sql.execute(unused).close(),
                    durable=False,
                    lock_key=caller.project_id,
                )
            raise
        return pb.CreateProcessResponse(process=started, session=issued)

    async def _start(self, caller: Principal, process: pb.Process) -> pb.Process:
        """Asks the worker first, so that a repeat does not wake the sandbox to start nothing."""
        request = worker_pb2.StartProcessRequest(process=process)
        worker = await locate.route(self._db, self._clients, caller, process.sandbox_id)
        backoff, waited = Backoff(*limits.RETRY_SECONDS), 0.0
        while True:
            try:
                return await with_retries(self._clients.worker(worker).StartProcess, request)
            except ServiceError as error:
                if error.reason is not Reason.WRONG_STATE or waited > limits.RESTART_SECONDS:
                    raise
            # It is parked, or its VM has ended and the report of that is on its way.
            await asyncio.sleep(delay := backoff.next_delay())
            waited += delay
            worker = await readiness.until_ready(self._db, caller, process.sandbox_id)

    async def GetProcess(self, request: pb.GetProcessRequest, context: Context) -> pb.Process:
        caller = access.caller_of(context)
        return await self._get_process(caller, request.sandbox_id, request.process_id)

    async def ListProcesses(
        self, request: pb.ListProcessesRequest, context: Context
    ) -> pb.ListProcessesResponse:
        caller = access.caller_of(context)
        if request.page_size < 0:
            raise fields.invalid("page_size", "must not be negative")
        sandbox, worker = await self._locate(caller, request.sandbox_id)
        if worker is None:
            return pb.ListProcessesResponse()
        request.sandbox_id = sandbox.id
        return (
            await none_if_missing(with_retries(worker.ListProcesses, request))
            or pb.ListProcessesResponse()
        )
