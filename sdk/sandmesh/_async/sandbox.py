"""One sandbox."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Self

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh import _limits, _requests, _sockets, records
from sandmesh._async import ports, runtime
from sandmesh._async.connection import Connection
from sandmesh._async.creation import making
from sandmesh._async.files import AsyncFiles
from sandmesh._async.process import AsyncProcess, start_process
from sandmesh._async.session import Session
from sandmesh._convert import build, read
from sandmesh._requests import UNCHANGED, Rules, Seconds, Secrets, Unchanged
from sandmesh._status import error_from_status
from sandmesh.errors import NotFoundError, ProcessStartError, SandmeshError, StateError
from sandmesh.v1 import ports_pb2, processes_pb2, sandboxes_pb2, sessions_pb2, snapshots_pb2

_BASH = "/bin/bash"
_SH = "/bin/sh"


class AsyncSandbox:
    """A handle on a sandbox. Each change returns when it has taken effect."""

    def __init__(
        self, connection: Connection, known: records.SandboxInfo | str, *, owned: bool = False
    ) -> None:
        self.id = known if isinstance(known, str) else known.id
        self._info = None if isinstance(known, str) else known
        self.files = AsyncFiles(connection, self.id)
        self._connection = connection
        self._owned = owned
        self._shell = _BASH
        self._port_sessions: dict[int, Session] = {}

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AsyncSandbox) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self._owned:
                await runtime.finish(self.delete)
        except SandmeshError as failure:
            if error is None:
                raise
            error.add_note(f"sandbox {self.id} could not be deleted: {failure}")

    @property
    def info(self) -> records.SandboxInfo:
        """As last seen; `refresh` asks again."""
        if self._info is None:
            message = f"sandbox {self.id} has not been read yet; call refresh() first"
            raise StateError(message, reason="NOT_READ")
        return self._info

    @property
    def alias(self) -> str:
        return self.info.alias

    @property
    def labels(self) -> Mapping[str, str]:
        return self.info.labels

    @property
    async def state(self) -> records.State:
        """Asks the server."""
        try:
            return (await self.refresh()).state
        except NotFoundError:
            return "deleted"

    async def refresh(self) -> records.SandboxInfo:
        request = sandboxes_pb2.GetSandboxRequest(sandbox_id=self.id)
        self._saw(await self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    async def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bytes | str | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES,
    ) -> records.Result:
        """Runs a command to its end. A string goes through a shell; a list is the argv.

        Neither a non-zero exit nor a timeout raises. If this call is interrupted, the command
        is killed.
        """
        process = await self.start(
            command, cwd=cwd, env=env, user=user, stdin=bool(stdin), timeout=timeout
        )
        return await process._communicate(stdin, max_output_bytes)

    async def start(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bool = True,
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
    ) -> AsyncProcess:
        """Starts a command. `pty` gives it a terminal, of `(rows, columns)` if it is a pair."""
        terminal = {"rows": pty[0], "columns": pty[1]} if isinstance(pty, tuple) else {}
        options = {"cwd": cwd, "env": env, "user": user, "stdin": stdin, "timeout": timeout}

        async def launch(argv: Sequence[str]) -> AsyncProcess:
            process = build(
                processes_pb2.Process, argv=argv, terminal=terminal if pty else None, **options
            )
            request = processes_pb2.CreateProcessRequest(sandbox_id=self.id, process=process)
            return await start_process(self._connection, request)

        if not isinstance(command, str):
            return await launch(command)
        # Trying bash first costs an image that has it nothing, and one that lacks it one call.
        shell = self._shell
        try:
            return await launch([shell, "-c", command])
        except ProcessStartError as error:
            if shell == _SH or (error.field or "").endswith(("cwd", "user")):
                raise
        process = await launch([_SH, "-c", command])
        self._shell = _SH
        return process

    async def process(self, process_id: str) -> AsyncProcess:
        """A handle on a command that was started earlier, by anyone."""
        request = build(processes_pb2.GetProcessRequest, sandbox_id=self.id, process_id=process_id)
        info = await self._connection.fetch(request, processes_pb2.Process, records.ProcessInfo)
        return AsyncProcess(self._connection, info)

    async def processes(self) -> list[AsyncProcess]:
        """Its commands, running or ended, oldest first."""
        request = processes_pb2.ListProcessesRequest(sandbox_id=self.id)
        reply = processes_pb2.ListProcessesResponse
        infos = await self._connection.fetch_all(request, reply, records.ProcessInfo)
        return [AsyncProcess(self._connection, info) for info in infos]

    async def preview(
        self,
        port: int,
        *,
        public: bool = False,
        path: str | None = None,
        ttl: Seconds | None = None,
    ) -> records.Preview:
        """A URL for a browser. Unless it is `public`, only the first to open it is let in."""
        request = build(
            ports_pb2.CreatePreviewRequest,
            sandbox_id=self.id,
            port=port,
            public=public,
            path=path,
            ttl=ttl,
        )
        return await self._connection.fetch(request, ports_pb2.Preview, records.Preview)

    async def previews(self) -> list[records.Preview]:
        """Those that have not ended, oldest first."""
        request = build(ports_pb2.ListPreviewsRequest, sandbox_id=self.id)
        reply = ports_pb2.ListPreviewsResponse
        return await self._connection.fetch_all(request, reply, records.Preview)

    async def revoke_preview(self, preview: records.Preview | str) -> None:
        """Ends a preview, given it or its `session_id`, and closes its connections."""
        session_id = preview if isinstance(preview, str) else preview.session_id
        request = build(sessions_pb2.DeleteSessionRequest, session_id=session_id)
        await self._connection.call(request, Empty)

    @runtime.opens
    async def connect(self, port: int) -> ports.AsyncPortConnection:
        """A TCP connection to a server in the sandbox, whatever its network policy."""
        return await ports.connect(self._port_session(port))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        on_error: Callable[[SandmeshError], object] | None = None,
    ) -> contextlib.AbstractAsyncContextManager[int]:
        """While its block runs, passes connections from a local port, which it gives, to `port`."""
        return ports.forward(self._port_session(port), address, local_port, on_error)

    def _port_session(self, port: int) -> Session:
        _sockets.check_port(port, "port")
        return self._port_sessions.setdefault(port, Session(self._connection, self.id, port=port))

    async def pause(self) -> None:
        """Stops execution and keeps memory resident."""
        await self._change(sandboxes_pb2.PauseSandboxRequest)

    async def suspend(self) -> None:
        """Stores memory, disk and output, and releases the VM."""
        await self._change(sandboxes_pb2.SuspendSandboxRequest)

    async def wake(self, *, capacity_timeout: Seconds | None = None) -> None:
        """Runs a paused or suspended sandbox again."""
        await self._change(sandboxes_pb2.WakeSandboxRequest, capacity_timeout=capacity_timeout)

    async def restart(self, *, capacity_timeout: Seconds | None = None) -> None:
        """Cold-boots the kept disk. Memory and running commands are dropped."""
        await self._change(sandboxes_pb2.RestartSandboxRequest, capacity_timeout=capacity_timeout)

    async def delete(self) -> None:
        """Deletes the sandbox in any state. One that is already gone is no error."""
        request = sandboxes_pb2.DeleteSandboxRequest(sandbox_id=self.id)
        with contextlib.suppress(NotFoundError):
            await self._connection.operate(request, Empty)

    async def fork(
        self,
        count: int | None = None,
        *,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        children: Sequence[records.ForkChild] | None = None,
        inherit_secrets: bool = False,
        capacity_timeout: Seconds | None = None,
    ) -> list["AsyncSandbox"]:
        """Copies the sandbox, with its memory and running commands. Gives all children or none."""
        request = build(
            sandboxes_pb2.ForkSandboxRequest,
            sandbox_id=self.id,
            count=count,
            env=env,
            labels=labels,
            children=children,
            inherit_secrets=inherit_secrets,
            capacity_timeout=capacity_timeout,
        )
        async with making(self._connection, request) as operation:
            reply = await self._connection.result_of(operation, sandboxes_pb2.ForkSandboxResponse)
            for result in reply.results:
                if result.HasField("error"):
                    raise error_from_status(result.error)
            infos = [read(records.SandboxInfo, result.sandbox) for result in reply.results]
            return [AsyncSandbox(self._connection, info) for info in infos]

    async def snapshot(
        self, alias: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> records.Snapshot:
        """Stores memory and disk as they are now, for `Client.create(snapshot=...)`."""
        snapshot = {"sandbox_id": self.id, "alias": alias, "labels": labels}
        request = build(snapshots_pb2.CreateSnapshotRequest, snapshot=snapshot)
        reply = await self._connection.operate(request, snapshots_pb2.Snapshot)
        return read(records.Snapshot, reply)

    async def update(
        self,
        *,
        alias: str | Unchanged | None = UNCHANGED,
        labels: Mapping[str, str] | Unchanged = UNCHANGED,
        idle_timeout: Seconds | Unchanged = UNCHANGED,
        idle_action: records.IdleAction | Unchanged = UNCHANGED,
        wake_on_use: bool | Unchanged = UNCHANGED,
        ttl: Seconds | Unchanged | None = UNCHANGED,
        expire_time: datetime | Unchanged | None = UNCHANGED,
        run_timeout: Seconds | Unchanged | None = UNCHANGED,
        delete_on_run_timeout: bool | Unchanged = UNCHANGED,
        etag: str | None = None,
    ) -> records.SandboxInfo:
        """Changes what is given. `labels` replaces them all; `None` removes an alias or a limit."""
        own = _requests.changed(alias=alias, labels=labels)
        lifecycle = _requests.changed(
            idle_timeout=idle_timeout,
            idle_action=idle_action,
            wake_on_use=wake_on_use,
            run_timeout=run_timeout,
            delete_on_run_timeout=delete_on_run_timeout,
            **_requests.expiry(ttl, expire_time),
        )
        if not own and not lifecycle:
            return await self.refresh()
        request = build(
            sandboxes_pb2.UpdateSandboxRequest,
            sandbox_id=self.id,
            sandbox=own | {"lifecycle": lifecycle or None},
            update_mask=_requests.mask([*own, *(f"lifecycle.{name}" for name in lifecycle)]),
            etag=etag,
        )
        self._saw(await self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    async def set_policy(
        self,
        policy: str | records.NetworkPolicy | None = None,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        rules: Rules = (),
        allow_public: bool = False,
        etag: str | None = None,
    ) -> None:
        """Replaces the whole network policy, with rules or by name. With neither, denies all."""
        message = _requests.network_policy(policy, allow, deny, rules, allow_public)
        await self._change(sandboxes_pb2.SetNetworkPolicyRequest, network_policy=message, etag=etag)

    async def allow(self, *rules: str) -> None:
        """Adds allow rules."""
        await self._change(sandboxes_pb2.EditNetworkPolicyRequest, allow=rules)

    async def revoke(self, *rules: str) -> None:
        """Removes allow rules. Their open connections are dead on return."""
        await self._change(sandboxes_pb2.EditNetworkPolicyRequest, revoke=rules)

    async def set_secrets(self, secrets: Secrets, *, etag: str | None = None) -> None:
        """Replaces the secrets that the proxy adds to this sandbox's requests."""
        attachments = _requests.attachments(secrets)
        await self._change(sandboxes_pb2.SetSecretsRequest, secrets=attachments, etag=etag)

    async def egress_log(
        self, *, denied_only: bool = False, after_sequence: int = 0
    ) -> records.EgressLog:
        """What the sandbox was allowed and denied, oldest first."""
        request = build(
            sandboxes_pb2.ListEgressLogRequest,
            sandbox_id=self.id,
            denied_only=denied_only,
            after_sequence=after_sequence,
        )
        log = records.EgressLog()
        for page in await self._connection.pages(request, sandboxes_pb2.ListEgressLogResponse):
            log.extend(read(records.EgressLogEntry, entry) for entry in page.entries)
            log.dropped = page.dropped
        return log

    async def usage(self) -> records.Usage:
        """CPU, memory and disk use, measured from outside the guest."""
        request = sandboxes_pb2.GetUsageRequest(sandbox_id=self.id)
        return await self._connection.fetch(request, sandboxes_pb2.Usage, records.Usage)

    async def _change(self, kind: type[Message], **values: object) -> None:
        request = build(kind, sandbox_id=self.id, **values)
        self._saw(await self._connection.operate(request, sandboxes_pb2.Sandbox))

    def _saw(self, sandbox: sandboxes_pb2.Sandbox) -> None:
        self._info = read(records.SandboxInfo, sandbox)
