# Generated from sandmesh/_async/sandbox.py by scripts/generate. DO NOT EDIT.
"""The handle on a sandbox: its commands, ports, lifecycle and network policy."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Self, TypeVar

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh import _limits, _requests, _sockets, records
from sandmesh._convert import to_message, to_record
from sandmesh._executions import Gatherer, OnResult, OnText
from sandmesh._hints import ExplainsAttributes, explains_keywords
from sandmesh._input import Stdin, checked_stdin
from sandmesh._requests import UNCHANGED, Rules, Seconds, Secrets, Unchanged
from sandmesh._status import error_from_status
from sandmesh._sync import ports, runtime
from sandmesh._sync.cells import Cell, Contexts
from sandmesh._sync.commands import Command
from sandmesh._sync.connection import Connection
from sandmesh._sync.creation import creating
from sandmesh._sync.files import Files
from sandmesh._sync.process import Process
from sandmesh._sync.session import Session
from sandmesh._sync.shell import Shell
from sandmesh.errors import NotFoundError, ProcessStartError, SandmeshError, StateError
from sandmesh.v1 import (
    cells_pb2,
    changes_pb2,
    ports_pb2,
    processes_pb2,
    sandboxes_pb2,
    sessions_pb2,
    shells_pb2,
    snapshots_pb2,
)

T = TypeVar("T")

_BASH = "/bin/bash"
_SH = "/bin/sh"


class Sandbox(ExplainsAttributes):
    """A handle on a sandbox. Each change returns when it has taken effect."""

    def __init__(
        self,
        connection: Connection,
        known: records.SandboxInfo | str,
        *,
        owned: bool = False,
        session: sessions_pb2.Session | None = None,
    ) -> None:
        self.id = known if isinstance(known, str) else known.id
        self._info = None if isinstance(known, str) else known
        self._session = Session(connection, self.id, session if session and session.id else None)
        self.files = Files(self._session)
        self.contexts = Contexts(self._session_for_starts)
        self._connection = connection
        self._owned = owned
        self._shell = _BASH
        self._port_sessions: dict[int, Session] = {}

    def __repr__(self) -> str:
        return f"<Sandbox {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sandbox) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self._owned:
                runtime.run_shielded(self.delete)
        except SandmeshError as failure:
            if error is None:
                raise
            error.add_note(f"sandbox {self.id} could not be deleted: {failure}")

    @property
    def info(self) -> records.SandboxInfo:
        """The sandbox's record as last fetched. `refresh` fetches it again."""
        if self._info is None:
            message = f"sandbox {self.id} has not been read yet; call refresh() first"
            raise StateError(message, reason="NOT_READ")
        return self._info

    @property
    def alias(self) -> str:
        """The alias in `info`, or an empty string."""
        return self.info.alias

    @property
    def labels(self) -> Mapping[str, str]:
        """The labels in `info`."""
        return self.info.labels

    @property
    def state(self) -> records.State:
        """The current state, fetched from the server.

        It is `"deleted"` once the sandbox is gone.
        """
        try:
            return (self.refresh()).state
        except NotFoundError:
            return "deleted"

    def refresh(self) -> records.SandboxInfo:
        """Fetches the sandbox's record, updates `info` and returns it."""
        request = sandboxes_pb2.GetSandboxRequest(sandbox_id=self.id)
        self._set_info(self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    @explains_keywords
    def run(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: Stdin | None = None,
        timeout: Seconds | None = None,
        max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES,
    ) -> records.Result:
        """Runs a command and waits for its result.

        Neither a non-zero exit nor a timeout raises. If this call is interrupted, the command is
        killed.

        Args:
            command: A string for bash, or for sh in an image without bash. A list is the argv.
            cwd: The working directory; by default, the template's.
            env: Environment variables, on top of the sandbox's.
            user: A name or number, with an optional `:group`; by default, the template's.
            stdin: The command's whole input: bytes, text, or a file that is open for reading.
            timeout: Kills the command after this long. By default, there is no limit.
            max_output_bytes: How much to keep of the end of stdout, and of stderr.
        """
        source = checked_stdin(stdin)
        options = {"cwd": cwd, "env": env, "user": user, "timeout": timeout}
        return self._with_shell(
            command,
            options | {"stdin": source is not None},
            lambda each: each.run(source, max_output_bytes),
        )

    @explains_keywords
    def start(
        self,
        command: str | Sequence[str],
        *,
        cwd: str | None = None,
        env: Mapping[str, str] | None = None,
        user: str | None = None,
        stdin: bool = True,
        pty: bool | tuple[int, int] = False,
        timeout: Seconds | None = None,
    ) -> Process:
        """Starts a command and returns a handle on it, without waiting for it to end.

        `stdin` keeps its input open, for `write`. `pty` gives it a terminal, of `(rows, columns)`
        if it is a pair. The other arguments are as for `run`.
        """
        terminal = {"rows": pty[0], "columns": pty[1]} if isinstance(pty, tuple) else {}
        options = {"cwd": cwd, "env": env, "user": user, "stdin": stdin, "timeout": timeout}
        return self._with_shell(
            command, options | {"terminal": terminal if pty else None}, Command.start
        )

    def _with_shell(
        self,
        command: str | Sequence[str],
        options: Mapping[str, object],
        begin: Callable[[Command], runtime.Pending[T]],
    ) -> T:
        """Calls `begin` on the command, which for a string is run by the image's shell."""
        session = self._session_for_starts()

        def prepare(argv: Sequence[str]) -> Command:
            process = to_message(processes_pb2.Process, argv=argv, **options)
            request = processes_pb2.RunProcessRequest(process=process)
            return Command(self._connection, session, request)

        if not isinstance(command, str):
            return begin(prepare(command))
        # Try bash, then sh: only an image without bash pays for an extra call.
        shell = self._shell
        try:
            return begin(prepare([shell, "-c", command]))
        except ProcessStartError as error:
            if shell == _SH or (error.field or "").endswith(("cwd", "user")):
                raise
        result = begin(prepare([_SH, "-c", command]))
        self._shell = _SH
        return result

    def _session_for_starts(self) -> Session:
        # An alias may name another sandbox by now, so it is looked up for each command.
        by_id = self.id.startswith("sbx_")
        return self._session if by_id else Session(self._connection, self.id, pin=True)

    def run_code(
        self,
        code: str,
        *,
        context: str | records.Context | None = None,
        language: str | None = None,
        timeout: Seconds | None = None,
        env: Mapping[str, str] | None = None,
        on_stdout: OnText = None,
        on_stderr: OnText = None,
        on_result: OnResult = None,
        max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES,
    ) -> records.Execution:
        """Runs a cell, as in a notebook, and waits for it. Its variables last for later cells.

        Neither an exception in the code nor a timeout raises: see the result's `error`. If this
        call is interrupted, so is the cell.

        Args:
            code: The value of its last expression is the result's `text`.
            context: Whose variables it has. Made on first use; by default, the language's own.
            language: `python`, `bash` or `javascript`; by default the context's, or else Python.
            timeout: Interrupts the cell after this long. By default, there is no limit.
            env: Environment variables for this cell only.
            on_stdout: Called with each piece of text as it is printed.
            on_stderr: The same, for standard error.
            on_result: Called with each table, chart or value as it is shown.
            max_output_bytes: How much to keep of the end of stdout, and of stderr.
        """
        request = to_message(
            cells_pb2.RunCodeRequest,
            code=code,
            context=context.name if isinstance(context, records.Context) else context,
            language=language,
            timeout=timeout,
            env=env,
        )
        gatherer = Gatherer(max_output_bytes, on_stdout, on_stderr, on_result)
        return Cell(self._connection, self._session_for_starts(), request).run(gatherer)

    def execution(self, process_id: str) -> records.Execution:
        """Waits for a cell that any client started, and returns all that it printed and showed."""
        process = self.process(process_id)
        cell = Cell(self._connection, process._session, cells_pb2.RunCodeRequest(), process)
        return cell.run(Gatherer(_limits.DEFAULT_MAX_OUTPUT_BYTES, None, None, None))

    def shell(
        self, name: str = "main", *, cwd: str | None = None, user: str | None = None
    ) -> Shell:
        """Returns a handle on the shell of this name, which its first call makes.

        `cwd` and `user` are for a new one; by default, the template's.
        """
        return Shell(self._connection, self._session_for_starts, name, cwd, user)

    def shells(self) -> list[records.ShellInfo]:
        """Returns the shells that exist, oldest first."""
        request, kind = shells_pb2.ListShellsRequest(), shells_pb2.ListShellsResponse
        reply = self._session_for_starts().call(request, kind)
        return [to_record(records.ShellInfo, each) for each in reply.shells]

    def _handle(self, info: records.ProcessInfo) -> Process:
        own = info.sandbox_id == self.id
        session = self._session if own else Session(self._connection, info.sandbox_id)
        return Process(self._connection, session, info)

    def process(self, process_id: str) -> Process:
        """Returns a handle on a process that any client started earlier."""
        request = to_message(
            processes_pb2.GetProcessRequest, sandbox_id=self.id, process_id=process_id
        )
        info = self._connection.fetch(request, processes_pb2.Process, records.ProcessInfo)
        return self._handle(info)

    def processes(self) -> list[Process]:
        """Returns the sandbox's processes, running or ended, oldest first."""
        request = processes_pb2.ListProcessesRequest(sandbox_id=self.id)
        reply = processes_pb2.ListProcessesResponse
        infos = self._connection.fetch_all(request, reply, records.ProcessInfo)
        return [self._handle(info) for info in infos]

    def preview(
        self,
        port: int,
        *,
        public: bool = False,
        path: str | None = None,
        ttl: Seconds | None = None,
    ) -> records.Preview:
        """Creates a URL at which a browser can open the HTTP server on `port`.

        Unless it is `public`, only the first browser to open it gets access. `path` is the first
        page, `/` by default. It lasts for `ttl`: 24 hours by default, and at most.
        """
        request = to_message(
            ports_pb2.CreatePreviewRequest,
            sandbox_id=self.id,
            port=port,
            public=public,
            path=path,
            ttl=ttl,
        )
        return self._connection.fetch(request, ports_pb2.Preview, records.Preview)

    def previews(self) -> list[records.Preview]:
        """Returns the previews that have not ended, oldest first."""
        request = to_message(ports_pb2.ListPreviewsRequest, sandbox_id=self.id)
        reply = ports_pb2.ListPreviewsResponse
        return self._connection.fetch_all(request, reply, records.Preview)

    def revoke_preview(self, preview: records.Preview | str) -> None:
        """Ends a preview, given it or its `session_id`, and closes its connections."""
        session_id = preview if isinstance(preview, str) else preview.session_id
        request = to_message(sessions_pb2.DeleteSessionRequest, session_id=session_id)
        self._connection.call(request, Empty)

    def connect(self, port: int) -> ports.PortConnection:
        """Opens a TCP connection to a server in the sandbox, whatever its network policy."""
        return ports.connect(self._port_session(port))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        on_error: Callable[[SandmeshError], object] | None = None,
    ) -> contextlib.AbstractContextManager[int]:
        """Forwards local TCP connections to `port` while its `with` block runs.

        It listens on `address` at `local_port`, or at a free port for 0, and the block gets that
        port's number. A connection that fails is reset, and `on_error` is called with the error.
        """
        return ports.forward(self._port_session(port), address, local_port, on_error)

    def _port_session(self, port: int) -> Session:
        _sockets.check_port(port, "port")
        return self._port_sessions.setdefault(port, Session(self._connection, self.id, port=port))

    def pause(self) -> None:
        """Stops execution and keeps memory resident."""
        self._change(sandboxes_pb2.PauseSandboxRequest)

    def suspend(self) -> None:
        """Saves memory, disk and output as a snapshot, and releases the VM."""
        self._change(sandboxes_pb2.SuspendSandboxRequest)

    def wake(self, *, capacity_timeout: Seconds | None = None) -> None:
        """Resumes a paused or suspended sandbox.

        `capacity_timeout` is how long to wait for capacity before raising `CapacityError`.
        """
        self._change(sandboxes_pb2.WakeSandboxRequest, capacity_timeout=capacity_timeout)

    def restart(
        self,
        *,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        capacity_timeout: Seconds | None = None,
    ) -> None:
        """Boots the sandbox again from its disk. Memory and running commands are lost.

        It can change the size, and keeps the id and the files. A size that is refused leaves the
        sandbox as it was.

        Args:
            vcpus: The new number; unchanged by default.
            memory_mib: The new amount; unchanged by default.
            disk_mib: The new size of the writable disk, which cannot shrink.
            capacity_timeout: How long to wait for capacity before raising `CapacityError`.
        """
        size = _requests.drop_none(vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib)
        self._change(
            sandboxes_pb2.RestartSandboxRequest,
            resources=size or None,
            capacity_timeout=capacity_timeout,
        )

    def rollback(
        self, snapshot: str | records.Snapshot, *, capacity_timeout: Seconds | None = None
    ) -> None:
        """Gives the sandbox a snapshot's memory, running commands and files, and runs it.

        It keeps its id, its previews, and its current policy and secrets. Commands that began after
        the snapshot end as `lost`. If this fails, the sandbox is as it was.

        Args:
            snapshot: A snapshot, or its id or alias. It may be another sandbox's, of the same size.
            capacity_timeout: How long a suspended or failed sandbox waits for capacity.
        """
        self._change(
            sandboxes_pb2.RollbackSandboxRequest,
            snapshot_id=snapshot.id if isinstance(snapshot, records.Snapshot) else snapshot,
            capacity_timeout=capacity_timeout,
        )
        # The snapshot may have the bash that this sandbox lacked.
        self._shell = _BASH

    def delete(self) -> None:
        """Deletes the sandbox in any state. One that is already gone is no error."""
        request = sandboxes_pb2.DeleteSandboxRequest(sandbox_id=self.id)
        with contextlib.suppress(NotFoundError):
            self._connection.run_operation(request, Empty)

    def fork(
        self,
        count: int | None = None,
        *,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        children: Sequence[records.ForkChild] | None = None,
        inherit_secrets: bool = False,
        capacity_timeout: Seconds | None = None,
    ) -> list["Sandbox"]:
        """Copies the sandbox, with its memory and running commands, and returns the copies.

        If any child cannot be created, none is kept.

        Args:
            count: How many children; by default the length of `children`, or else 1.
            env: Added to the parent's, for every child. Only new commands see it.
            labels: Added to the parent's, for every child.
            children: What differs for each child.
            inherit_secrets: Gives the children the parent's secrets. Needs the `policy` scope.
            capacity_timeout: How long to wait for capacity before raising `CapacityError`.
        """
        request = to_message(
            sandboxes_pb2.ForkSandboxRequest,
            sandbox_id=self.id,
            count=count,
            env=env,
            labels=labels,
            children=children,
            inherit_secrets=inherit_secrets,
            capacity_timeout=capacity_timeout,
        )
        with creating(self._connection, request) as operation:
            reply = self._connection.wait_for_result(operation, sandboxes_pb2.ForkSandboxResponse)
            for result in reply.results:
                if result.HasField("error"):
                    raise error_from_status(result.error)
            return [
                Sandbox(
                    self._connection, to_record(records.SandboxInfo, made), session=made.session
                )
                for made in (result.sandbox for result in reply.results)
            ]

    def snapshot(
        self,
        alias: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
    ) -> records.Snapshot:
        """Takes a snapshot of memory and disk, for `Client.create(snapshot=...)`.

        `alias` is a name that can stand for the snapshot's id. `ttl` deletes it after that long.
        """
        snapshot = {"sandbox_id": self.id, "alias": alias, "labels": labels, "ttl": ttl}
        request = to_message(snapshots_pb2.CreateSnapshotRequest, snapshot=snapshot)
        reply = self._connection.run_operation(request, snapshots_pb2.Snapshot)
        return to_record(records.Snapshot, reply)

    def changes(
        self,
        since: str | records.Snapshot | None = None,
        diff: bool = False,
        *,
        paths: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> records.Changes:
        """Lists what differs on disk from the template, or from the snapshot `since`.

        With `diff`, each text file has a unified diff. It looks only in `paths`, if there are any,
        and leaves out what a pattern in `exclude` matches, such as `.git` or `*.pyc`. Past `limit`
        changes, by default 10,000, the list is `truncated`. It wakes nothing.
        """
        request = to_message(
            changes_pb2.ListChangesRequest,
            sandbox_id=self.id,
            since=since.id if isinstance(since, records.Snapshot) else since,
            diff=diff,
            paths=paths,
            exclude=exclude,
            limit=limit,
        )
        reply = self._connection.call(
            request, changes_pb2.ListChangesResponse, timeout=_limits.CHANGES_SECONDS
        )
        found = (to_record(records.Change, change) for change in reply.changes)
        return records.Changes(found, truncated=reply.truncated)

    def update(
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
        """Changes the given fields, as in `Client.create`, and returns the new `info`.

        `labels` replaces them all, and `None` removes an alias or a time limit. With `info.etag` as
        `etag`, raises `ConflictError` if another change came first.
        """
        own = _requests.drop_unchanged(alias=alias, labels=labels)
        lifecycle = _requests.drop_unchanged(
            idle_timeout=idle_timeout,
            idle_action=idle_action,
            wake_on_use=wake_on_use,
            run_timeout=run_timeout,
            delete_on_run_timeout=delete_on_run_timeout,
            **_requests.expiry(ttl, expire_time),
        )
        if not own and not lifecycle:
            return self.refresh()
        request = to_message(
            sandboxes_pb2.UpdateSandboxRequest,
            sandbox_id=self.id,
            sandbox=own | {"lifecycle": lifecycle or None},
            update_mask=_requests.field_mask([*own, *(f"lifecycle.{name}" for name in lifecycle)]),
            etag=etag,
        )
        self._set_info(self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    def set_policy(
        self,
        policy: str | records.NetworkPolicy | None = None,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        rules: Rules = (),
        allow_public: bool = False,
        etag: str | None = None,
    ) -> None:
        """Replaces the whole network policy, with rules or by name. With neither, denies all.

        The policy is given as for `Client.create`, and `etag` is as for `update`.
        """
        message = _requests.network_policy(policy, allow, deny, rules, allow_public)
        self._change(sandboxes_pb2.SetNetworkPolicyRequest, network_policy=message, etag=etag)

    def allow(self, *rules: str) -> None:
        """Adds allow rules in short form, such as `db.example.com:5432`, to the network policy."""
        self._change(sandboxes_pb2.EditNetworkPolicyRequest, allow=rules)

    def revoke(self, *rules: str) -> None:
        """Removes allow rules, and returns once the connections that they allowed are closed."""
        self._change(sandboxes_pb2.EditNetworkPolicyRequest, revoke=rules)

    def set_secrets(self, secrets: Secrets, *, etag: str | None = None) -> None:
        """Replaces the secrets that the proxy adds to this sandbox's requests.

        Each is a secret's name or a `SecretAttachment`. `etag` is as for `update`.
        """
        attachments = _requests.attachments(secrets)
        self._change(sandboxes_pb2.SetSecretsRequest, secrets=attachments, etag=etag)

    def egress_log(
        self, *, denied_only: bool = False, after_sequence: int = 0
    ) -> records.EgressLog:
        """Returns the network policy's decisions on this sandbox's traffic, oldest first.

        `after_sequence` selects only entries with a higher `sequence`.
        """
        request = to_message(
            sandboxes_pb2.ListEgressLogRequest,
            sandbox_id=self.id,
            denied_only=denied_only,
            after_sequence=after_sequence,
        )
        log = records.EgressLog()
        for page in self._connection.pages(request, sandboxes_pb2.ListEgressLogResponse):
            log.extend(to_record(records.EgressLogEntry, entry) for entry in page.entries)
            log.dropped = page.dropped
        return log

    def usage(self) -> records.Usage:
        """Returns CPU, memory and disk use, measured from outside the guest."""
        request = sandboxes_pb2.GetUsageRequest(sandbox_id=self.id)
        return self._connection.fetch(request, sandboxes_pb2.Usage, records.Usage)

    def _change(self, kind: type[Message], **values: object) -> None:
        """Runs an operation on this sandbox, and updates `info` from its result."""
        request = to_message(kind, sandbox_id=self.id, **values)
        self._set_info(self._connection.run_operation(request, sandboxes_pb2.Sandbox))

    def _set_info(self, sandbox: sandboxes_pb2.Sandbox) -> None:
        self._info = to_record(records.SandboxInfo, sandbox)
