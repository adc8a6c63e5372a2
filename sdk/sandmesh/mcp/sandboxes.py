"""Tracks the sandboxes that this server created. Tools can reach no others."""

from collections.abc import Callable, Mapping
from typing import Any

from sandmesh import AsyncClient, AsyncSandbox
from sandmesh.mcp.owned import Owned

LABEL = "sandmesh-mcp"


class Sandboxes(Owned[AsyncSandbox]):
    """Creates, forks and deletes this server's sandboxes, at most `limit` at once."""

    def __init__(
        self, client: AsyncClient, server_id: str, limit: int, options: Mapping[str, Any]
    ) -> None:
        """Takes the operator's `options`, which are passed to every create."""
        super().__init__("sandbox", "sandboxes", limit)
        self.label = {LABEL: server_id}
        self._client = client
        self._options = {**options, "labels": {**options.get("labels", {}), **self.label}}

    async def create(self, on_log: Callable[[str], object]) -> AsyncSandbox:
        with self.reserve(1):
            box = await self._client.create(**self._options, on_log=on_log)
            self.items[box.id] = box
            return box

    async def fork(self, sandbox_id: str, count: int) -> list[AsyncSandbox]:
        parent = self.get(sandbox_id)
        with self.reserve(count):
            children = await parent.fork(count, inherit_secrets=bool(self._options.get("secrets")))
            self.items |= {child.id: child for child in children}
            return children

    async def delete(self, sandbox_id: str) -> None:
        await self.get(sandbox_id).delete()
        self.items.pop(sandbox_id, None)

    async def delete_all(self) -> None:
        """Deletes them all by label, which also finds one whose create was never answered."""
        if self.used:
            await self._client.purge(labels=self.label)
