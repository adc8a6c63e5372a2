# Generated from sandmesh/_async/sandbox_commands.py by scripts/generate. DO NOT EDIT.
"""The part of the handle on a sandbox that runs commands, cells and shells."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from sandmesh import _limits, records
from sandmesh._convert import to_message, to_record
from sandmesh._executions import Gatherer, OnResult, OnText
from sandmesh._hints import explains_keywords
from sandmesh._input import Stdin, checked_stdin
from sandmesh._requests import Seconds
from sandmesh._sync import runtime
from sandmesh._sync.cells import Cell
from sandmesh._sync.commands import Command
from sandmesh._sync.process import Process
from sandmesh._sync.sandbox_base import SandboxBase
from sandmesh._sync.session import Session
from sandmesh._sync.shell import Shell
from sandmesh.errors import ProcessStartError
from sandmesh.v1 import (
    cells_pb2,
    processes_pb2,
    shells_pb2,
)

T = TypeVar("T")

BASH = "/bin/bash"
_SH = "/bin/sh"


class RunsCommands(SandboxBase):
    """The methods of a sandbox that start processes and find them again."""

    _shell = BASH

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
            language: `python`, `bash`, `javascript` or `typescript`; by default the context's, or
                else Python.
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
