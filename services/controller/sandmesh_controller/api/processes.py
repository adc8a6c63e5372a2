"""`ProcessService` and `SessionService`. Processes live on the worker; sessions live here."""

import asyncio
import contextlib

import sqlalchemy as sa
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import processes_pb2 as pb
from sandmesh.v1 import sessions_pb2
from sandmesh.v1.permissions_pb2 import (
    SESSION_KIND_FILES,
    SESSION_KIND_PORT,
    SESSION_KIND_PROCESS,
    SessionKind,
)
from sandmesh.v1.processes_pb2_grpc import ProcessServiceServicer
from sandmesh.v1.sessions_pb2_grpc import SessionServiceServicer
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id, new_id
from sandmesh_common.internal.v1 import authority_pb2, worker_pb2
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api, none_if_missing
from sandmesh_controller.api.idempotency import amend, once
from sandmesh_controller.clients import backoff, with_retries
from sandmesh_controller.db.session_models import Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import WorkerInfo
from sandmesh_controller.resources import access, fields
from sandmesh_controller.sandboxes import readiness
from sandmesh_controller.sandboxes.sessions import open_session
from sandmesh_controller.timers import revoke_session
from sandmesh_controller.workers.reports import mark_active

# Follows the session's id in what is remembered of a request, once its process has started.
_STARTED = " started"


class ProcessApi(Api, ProcessServiceServicer, SessionServiceServicer):
    """Serves `ProcessService` and `SessionService`."""

    async def CreateProcess(
        self, request: pb.CreateProcessRequest, context: Context
    ) -> pb.CreateProcessResponse:
        caller = access.caller_of(context)
        process = _checked_process(request.process)
        status = readiness.Readiness()
        repeat, has_run = True, False

        def record(tx: Transaction) -> Session:
            nonlocal has_run, status, repeat
            session, status, repeat = None, readiness.Readiness(), True

            def first_time() -> bytes:
                nonlocal session, status, repeat
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                status, repeat = readiness.check(tx, sandbox), False
                mark_active(tx, [{"sandbox": sandbox.id, "time": tx.now}])
                session = open_session(tx, sandbox, SESSION_KIND_PROCESS, new_id("prc"))
                return session.id.encode()

            remembered = once(tx, caller, request, first_time).decode()
            has_run = remembered.endswith(_STARTED)
            return session or _find_session(tx, caller, remembered.removesuffix(_STARTED))

        # A process does not outlive a power loss, so its session need not wait for the disk.
        session = await self._db.write(record, durable=False)
        process.id, process.sandbox_id = session.process_id, session.sandbox_id
        try:
            # A repeat must not wake the sandbox only to learn that there is nothing to start.
            if repeat and (known := await self._process(caller, process.sandbox_id, process.id)):
                await self._note_start(caller, request.request_id, session)
                return pb.CreateProcessResponse(
                    process=known, session=await self._issue(caller, session)
                )
            if has_run:
                raise ServiceError(
                    Reason.NOT_FOUND,
                    f"this request already ran as process {process.id}, which is no longer kept",
                    field="request_id",
                )
            worker = status.worker or await readiness.until_ready(
                self._db, caller, session.sandbox_id, parked=status.needs_wake
            )
            # Before the start, so that no process runs whose caller got only an error.
            issued = await self._issue(caller, session)
            started = await self._start(caller, worker, process)
            await self._note_start(caller, request.request_id, session)
            return pb.CreateProcessResponse(process=started, session=issued)
        except ServiceError:
            # With a request id, the session is what makes a repeat use the same process id.
            if not request.request_id:
                unused = sa.delete(Session).where(Session.id == session.id)
                await self._db.write(lambda tx: tx.sql.execute(unused).close(), durable=False)
            raise

    async def _note_start(self, caller: Principal, request_id: str, session: Session) -> None:
        """Records with the request that its process has started.

        A worker forgets old processes sooner than we forget requests, and would start anew.
        """
        if request_id:
            result = f"{session.id}{_STARTED}".encode()
            # The process runs, so its caller must get it even if the disk is full.
            with contextlib.suppress(ServiceError):
                await self._db.write(
                    lambda tx: amend(tx, caller, request_id, result), durable=False
                )

    async def _start(
        self, caller: Principal, worker: WorkerInfo, process: pb.Process
    ) -> pb.Process:
        request = worker_pb2.StartProcessRequest(process=process)
        delays, waited = backoff(), 0.0
        while True:
            try:
                return await with_retries(self._clients.worker(worker).StartProcess, request)
            except ServiceError as error:
                if error.reason is not Reason.WRONG_STATE or waited > limits.RESTART_SECONDS:
                    raise
            # A pause or a suspend got in between, or the VM has ended and its report is on its way.
            await asyncio.sleep(delay := next(delays))
            waited += delay
            worker = await readiness.until_ready(self._db, caller, process.sandbox_id)

    async def _process(self, caller: Principal, name: str, process_id: str) -> pb.Process | None:
        sandbox, worker = await self._locate(caller, name)
        if worker is None or not is_id(process_id, "prc"):
            return None
        request = pb.GetProcessRequest(sandbox_id=sandbox.id, process_id=process_id)
        return await none_if_missing(with_retries(worker.GetProcess, request))

    async def GetProcess(self, request: pb.GetProcessRequest, context: Context) -> pb.Process:
        caller = access.caller_of(context)
        process = await self._process(caller, request.sandbox_id, request.process_id)
        if process is None:
            raise access.not_found("process", request.process_id, "process_id")
        return process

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

    async def CreateSession(
        self, request: sessions_pb2.CreateSessionRequest, context: Context
    ) -> sessions_pb2.Session:
        caller = access.caller_of(context)
        kind = _kind_of(request)
        if request.process_id and not await self._process(
            caller, request.sandbox_id, request.process_id
        ):
            raise access.not_found("process", request.process_id, "process_id")

        def record(tx: Transaction) -> Session:
            def first_time() -> bytes:
                sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
                return open_session(tx, sandbox, kind, request.process_id, request.port).id.encode()

            return _find_session(tx, caller, once(tx, caller, request, first_time).decode())

        return await self._issue(caller, await self._db.write(record, durable=False))

    async def RenewSession(
        self, request: sessions_pb2.RenewSessionRequest, context: Context
    ) -> sessions_pb2.Session:
        caller = access.caller_of(context)

        def renew(tx: Transaction) -> Session:
            # A repeat gets a fresh token too, since the first may have expired.
            once(tx, caller, request, bytes)
            session = _find_session(tx, caller, request.session_id)
            session.token_time = tx.now
            return session

        return await self._issue(caller, await self._db.write(renew, durable=False))

    async def DeleteSession(
        self, request: sessions_pb2.DeleteSessionRequest, context: Context
    ) -> Empty:
        caller = access.caller_of(context)

        def revoke(tx: Transaction) -> None:
            once(tx, caller, request, bytes)
            session = _find_session(tx, caller, request.session_id, even_revoked=True)
            session.revoked = session.revoke_due = True

        await self._db.write(revoke, allow_on_full_disk=True)
        # If this fails, the timers finish it.
        await revoke_session(self._db, self._clients, request.session_id)
        return Empty()

    async def _issue(self, caller: Principal, session: Session) -> sessions_pb2.Session:
        kind = SessionKind.ValueType(session.kind)
        attachment = authority_pb2.Attachment(
            session_id=session.id,
            kind=kind,
            project_id=session.project_id,
            sandbox_id=session.sandbox_id,
            process_id=session.process_id,
            port=session.port,
            subject=caller.subject,
            credential_id=caller.credential_id,
        )
        request = authority_pb2.MintAttachmentTokenRequest(attachment=attachment)
        minted = await with_retries(self._clients.tokens.MintAttachmentToken, request)
        return sessions_pb2.Session(
            id=session.id,
            token=minted.token,
            url=f"{self._db.settings.data_plane_url.rstrip('/')}/v1/sessions/{session.id}",
            expire_time=minted.expire_time,
            kind=kind,
            sandbox_id=session.sandbox_id,
            process_id=session.process_id,
            port=session.port,
        )


def _kind_of(request: sessions_pb2.CreateSessionRequest) -> int:
    if request.HasField("port"):
        fields.check_range(request.port, 1, limits.MAX_PORT, "port")
        return SESSION_KIND_PORT
    if request.files:
        return SESSION_KIND_FILES
    if not request.process_id:
        raise fields.invalid("process_id", "is required, unless `files` or `port` is set")
    return SESSION_KIND_PROCESS


def _find_session(
    tx: Transaction, caller: Principal, session_id: str, *, even_revoked: bool = False
) -> Session:
    session = tx.sql.get(Session, session_id)
    if session is not None and (even_revoked or not session.revoked):
        with contextlib.suppress(ServiceError):
            access.find_sandbox(tx, caller, session.sandbox_id)
            return session
    raise access.not_found("session", session_id, "session_id")


def _checked_process(process: pb.Process) -> pb.Process:
    """A copy that has only what a caller may set."""
    if not process.argv or not process.argv[0]:
        raise fields.invalid("process.argv", "must name a program")
    fields.check_size(process.argv, limits.MAX_ARGUMENTS, "arguments", "process.argv")
    for index, argument in enumerate(process.argv):
        _check_string(argument, limits.MAX_ARGUMENT_BYTES, f"process.argv[{index}]")
    fields.check_size(
        "".join(process.argv).encode(), limits.MAX_ARGV_BYTES, "bytes", "process.argv"
    )
    fields.check_env(process.env, "process.env")
    _check_string(process.cwd, limits.MAX_PATH_BYTES, "process.cwd")
    fields.check_text(process.user, limits.MAX_USER_LENGTH, "process.user")
    checked = pb.Process(
        argv=process.argv, env=process.env, cwd=process.cwd, user=process.user, stdin=process.stdin
    )
    if process.HasField("timeout"):
        fields.seconds(process.timeout, 0.001, limits.MAX_LIFETIME_SECONDS, "process.timeout")
        checked.timeout.CopyFrom(process.timeout)
    if process.HasField("terminal"):
        for side in ("rows", "columns"):
            size = getattr(process.terminal, side)
            fields.check_range(size, 0, limits.MAX_TERMINAL_SIZE, f"process.terminal.{side}")
        checked.terminal.CopyFrom(process.terminal)
    return checked


def _check_string(text: str, most_bytes: int, field: str) -> None:
    fields.check_size(text.encode(), most_bytes, "bytes", field)
    if "\0" in text:
        raise fields.invalid(field, "must not have a NUL byte")
