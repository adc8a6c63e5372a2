"""What every part of the handle on a sandbox needs: its id, its record and its session."""

from collections.abc import Mapping

from google.protobuf.message import Message

from sandmesh import records
from sandmesh._async.cells import AsyncContexts
from sandmesh._async.connection import Connection
from sandmesh._async.files import AsyncFiles
from sandmesh._async.session import Session
from sandmesh._convert import to_message, to_record
from sandmesh._hints import ExplainsAttributes
from sandmesh.errors import NotFoundError, StateError
from sandmesh.v1 import (
    sandboxes_pb2,
    sessions_pb2,
)


class SandboxBase(ExplainsAttributes):
    """A sandbox's identity and last known record."""

    def __init__(
        self,
        connection: Connection,
        known: records.SandboxInfo | str,
        session: sessions_pb2.Session | None,
    ) -> None:
        self.id = known if isinstance(known, str) else known.id
        self._info = None if isinstance(known, str) else known
        self._session = Session(connection, self.id, session if session and session.id else None)
        self.files = AsyncFiles(self._session)
        self.contexts = AsyncContexts(self._session_for_starts)
        self._connection = connection
        self._port_sessions: dict[int, Session] = {}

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
    async def state(self) -> records.State:
        """The current state, fetched from the server.

        It is `"deleted"` once the sandbox is gone.
        """
        try:
            return (await self.refresh()).state
        except NotFoundError:
            return "deleted"

    async def refresh(self) -> records.SandboxInfo:
        """Fetches the sandbox's record, updates `info` and returns it."""
        request = sandboxes_pb2.GetSandboxRequest(sandbox_id=self.id)
        self._set_info(await self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    def _session_for_starts(self) -> Session:
        # An alias may name another sandbox by now, so it is looked up for each command.
        by_id = self.id.startswith("sbx_")
        return self._session if by_id else Session(self._connection, self.id, pin=True)

    async def _change(self, kind: type[Message], **values: object) -> None:
        """Runs an operation on this sandbox, and updates `info` from its result."""
        request = to_message(kind, sandbox_id=self.id, **values)
        self._set_info(await self._connection.run_operation(request, sandboxes_pb2.Sandbox))

    def _set_info(self, sandbox: sandboxes_pb2.Sandbox) -> None:
        self._info = to_record(records.SandboxInfo, sandbox)
