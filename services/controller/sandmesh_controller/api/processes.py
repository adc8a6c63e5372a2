"""Serves `ProcessService`. Processes live on the worker, which also deduplicates their starts."""

import asyncio
import contextlib
import functools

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
from sandmesh_controller.api.idempotency import amend, once
from sandmesh_controller.api.sessions import find_session
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db.session_models import Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import attachments, readiness, sessions

# Follows the session's id in what is remembered of a request, once its process has started. So it
# does not run again even on a worker that has lost its records.
_STARTED = " started"


class ProcessApi(Api, ProcessServiceServicer):
    """Starts, reads and lists processes for a caller with a management token."""

    async def CreateProcess(
        self, request: pb.CreateProcessRequest, context: Context
    ) -> pb.CreateProcessResponse:
        caller = access.caller_of(context)
        process = checked_process(request.process)

        def record(tx: Transaction) -> tuple[Attachment, bool]:
            def first_time() -> bytes:
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                # A sandbox that will not run is refused before anything is kept.
                readiness.check(tx, sandbox)
                kind, process_id = SESSION_KIND_PROCESS, new_id("prc")
                return sessions.open_session(tx, caller, sandbox, kind, process_id).id.encode()

            remembered = once(tx, caller, request, first_time).decode()
            session = find_session(tx, caller, remembered.removesuffix(_STARTED))
            sessions.note_token(tx, caller, session)
            return attachments.describe(tx, caller, session), remembered.endswith(_STARTED)

        # A process does not outlive a power loss, so its session need not wait for the disk.
        write = functools.partial(self._db.write, durable=False, lock_key=caller.project_id)
        attachment, has_started = await write(record)
        process.id, process.sandbox_id = attachment.process_id, attachment.sandbox_id
        try:
            # Before the start, so that no process runs whose caller got only an error.
            issued = await self._issue(attachment)
            started = await (self._find_repeat if has_started else self._start)(caller, process)
        except ServiceError:
            # With a request id, the session is what makes a repeat use the same process id.
            if not request.request_id:
                unused = sa.delete(Session).where(Session.id == attachment.session_id)
                await write(lambda tx: tx.sql.execute(unused).close())
            raise
        if request.request_id and not has_started:
            result = f"{attachment.session_id}{_STARTED}".encode()
            # The process runs, so its caller must get it even if the disk is full.
            with contextlib.suppress(ServiceError):
                await write(lambda tx: amend(tx, caller, request.request_id, result))
        return pb.CreateProcessResponse(process=started, session=issued)

    async def _start(self, caller: Principal, process: pb.Process) -> pb.Process:
        """Waits for the sandbox's queued operations, or wakes it, and has its worker start."""
        request = worker_pb2.StartProcessRequest(process=process)
        backoff, waited = Backoff(*limits.RETRY_SECONDS), 0.0
        while True:
            worker = await readiness.until_ready(self._db, caller, process.sandbox_id)
            try:
                return await with_retries(self._clients.worker(worker).StartProcess, request)
            except ServiceError as error:
                if error.reason is not Reason.WRONG_STATE or waited > limits.RESTART_SECONDS:
                    raise
            # A pause or a suspend got in between, or the VM has ended and its report is on its way.
            await asyncio.sleep(delay := backoff.next_delay())
            waited += delay

    async def _find_repeat(self, caller: Principal, process: pb.Process) -> pb.Process:
        """Finds the process that a request has started. It wakes nothing, and starts nothing."""
        try:
            return await self._get_process(caller, process.sandbox_id, process.id)
        except ServiceError as error:
            if error.field != "process_id":
                raise
        message = f"this request already ran as process {process.id}, which is no longer kept"
        raise ServiceError(Reason.NOT_FOUND, message, field="request_id")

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
