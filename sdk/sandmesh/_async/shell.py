"""A named shell in a sandbox."""

from collections.abc import Callable

from google.protobuf.empty_pb2 import Empty

from sandmesh import _limits
from sandmesh._async.commands import Command
from sandmesh._async.connection import Connection
from sandmesh._async.process import AsyncProcess
from sandmesh._async.session import Session
from sandmesh._convert import to_message
from sandmesh._requests import Seconds
from sandmesh.records import Result
from sandmesh.v1 import shells_pb2


class AsyncShell:
    """A handle on a shell whose directory, variables and functions last between calls.

    It is made by its first call, and every client that uses its name shares it.
    """

    def __init__(
        self,
        connection: Connection,
        session: Callable[[], Session],
        name: str,
        cwd: str | None,
        user: str | None,
    ) -> None:
        self.name = name
        self._connection = connection
        self._session = session
        self._options = {"name": name, "cwd": cwd, "user": user}

    def __repr__(self) -> str:
        return f"<AsyncShell {self.name}>"

    async def run(
        self,
        command: str,
        *,
        timeout: Seconds | None = None,
        max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES,
    ) -> Result:
        """Runs a command, after any earlier ones, and waits for its result. Its input is empty.

        Neither a non-zero exit nor a timeout raises. A timeout, or an interruption of this call,
        ends the command and what it started, and keeps the shell.
        """
        return await self._command(command, timeout).run(None, max_output_bytes)

    async def start(self, command: str, *, timeout: Seconds | None = None) -> AsyncProcess:
        """Queues a command and returns a handle on it, without waiting for it to end."""
        return await self._command(command, timeout).start()

    async def delete(self) -> None:
        """Ends the shell and all that it started. A later call makes a new one."""
        request = to_message(shells_pb2.DeleteShellRequest, name=self.name)
        await self._session().call(request, Empty)

    def _command(self, command: str, timeout: Seconds | None) -> Command:
        kind = shells_pb2.RunShellRequest
        request = to_message(kind, command=command, timeout=timeout, **self._options)
        return Command(self._connection, self._session(), request)
