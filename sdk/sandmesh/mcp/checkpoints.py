"""Tracks the snapshots that this server took. Tools can reach no others."""

import asyncio
import contextlib
from dataclasses import dataclass

from sandmesh import AsyncClient, AsyncSandbox
from sandmesh.errors import NotFoundError
from sandmesh.mcp.owned import Owned

LABEL = "sandmesh-mcp-checkpoint"


@dataclass(frozen=True)
class Checkpoint:
    """A snapshot, and what the model said of it."""

    id: str
    sandbox_id: str
    description: str


class Checkpoints(Owned[Checkpoint]):
    """Takes and deletes this server's checkpoints, at most `limit` at once."""

    def __init__(self, client: AsyncClient, server_id: str, limit: int, ttl: float) -> None:
        """Each expires after `ttl`, since a server that is killed outright cannot delete it."""
        super().__init__("checkpoint", "checkpoints", limit)
        self._client = client
        # Not the sandboxes' label, which a snapshot that somebody else takes of one has too.
        self.label = {LABEL: server_id}
        self._ttl = ttl

    async def create(self, box: AsyncSandbox, description: str) -> Checkpoint:
        with self.reserve(1):
            snapshot = await box.snapshot(labels=self.label, ttl=self._ttl)
            self.items[snapshot.id] = Checkpoint(snapshot.id, box.id, description)
            return self.items[snapshot.id]

    async def delete(self, checkpoint_id: str) -> None:
        await self._delete(self.get(checkpoint_id).id)
        self.items.pop(checkpoint_id, None)

    async def delete_all(self) -> None:
        """Deletes them all by label, which also finds one whose call was never answered."""
        if self.used:
            found = await self._client.snapshots.list(labels=self.label)
            await asyncio.gather(*(self._delete(each.id) for each in found))

    async def _delete(self, snapshot_id: str) -> None:
        with contextlib.suppress(NotFoundError):
            await self._client.snapshots.delete(snapshot_id)
