"""Tracks the sandboxes that this server created. Tools can reach no others."""

import contextlib
import secrets
from collections.abc import Iterator, Mapping
from typing import Any

from sandmesh import AsyncClient, AsyncSandbox
from sandmesh.errors import CapacityError, NotFoundError

LABEL = "sandmesh-mcp"


class Sandboxes:
    """Creates, forks, finds and deletes this server's sandboxes, at most `limit` at once."""

    def __init__(self, client: AsyncClient, options: Mapping[str, Any], limit: int) -> None:
        """Takes the operator's `options`, which are passed to every create."""
        self.label = {LABEL: secrets.token_hex(8)}
        self.limit = limit
        self._client = client
        self._options = {**options, "labels": {**options.get("labels", {}), **self.label}}
        self._sandboxes: dict[str, AsyncSandbox] = {}
        self._reserved = 0
        self._used = False

    def get(self, sandbox_id: str) -> AsyncSandbox:
        if sandbox_id not in self._sandboxes:
            raise NotFoundError(f"you have no sandbox with that id; yours are: {self._id_list()}")
        return self._sandboxes[sandbox_id]

    async def create(self) -> AsyncSandbox:
        with self._reserve(1):
            box = await self._client.create(**self._options)
            self._sandboxes[box.id] = box
            return box

    async def fork(self, sandbox_id: str, count: int) -> list[AsyncSandbox]:
        parent = self.get(sandbox_id)
        with self._reserve(count):
            children = await parent.fork(count, inherit_secrets=bool(self._options.get("secrets")))
            self._sandboxes |= {child.id: child for child in children}
            return children

    async def delete(self, sandbox_id: str) -> None:
        await self.get(sandbox_id).delete()
        self._sandboxes.pop(sandbox_id, None)

    async def delete_all(self) -> None:
        """Deletes them all by label, which also finds one whose create was never answered."""
        if self._used:
            await self._client.purge(labels=self.label)

    @contextlib.contextmanager
    def _reserve(self, count: int) -> Iterator[None]:
        """Counts `count` more sandboxes against the limit while the block creates them."""
        # Counted before anything is awaited, since a model may make many calls at once.
        if len(self._sandboxes) + self._reserved + count > self.limit:
            raise CapacityError(
                f"you may have {self.limit} sandboxes at once; delete one of: {self._id_list()}"
            )
        self._used = True
        self._reserved += count
        try:
            yield
        finally:
            self._reserved -= count

    def _id_list(self) -> str:
        return ", ".join(self._sandboxes) or "none"
