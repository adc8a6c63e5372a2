"""The things of one kind that this server made, which are all that its tools can reach."""

import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from sandmesh.errors import CapacityError, NotFoundError

T = TypeVar("T")


class Owned(Generic[T]):
    """Keeps them by id, at most `limit` at once."""

    def __init__(self, noun: str, plural: str, limit: int) -> None:
        self.items: dict[str, T] = {}
        self.limit = limit
        # Whether making one was ever tried.
        self.used = False
        self._noun, self._plural = noun, plural
        self._reserved = 0

    def get(self, item_id: str) -> T:
        if item_id not in self.items:
            raise NotFoundError(f"you have no {self._noun} with that id; yours are: {self._ids()}")
        return self.items[item_id]

    @contextlib.contextmanager
    def reserve(self, count: int) -> Iterator[None]:
        """Counts `count` more against the limit while the block makes them."""
        # Counted before anything is awaited, since a model may make many calls at once.
        if len(self.items) + self._reserved + count > self.limit:
            raise CapacityError(
                f"you may have {self.limit} {self._plural} at once; delete one of: {self._ids()}"
            )
        self.used = True
        self._reserved += count
        try:
            yield
        finally:
            self._reserved -= count

    def _ids(self) -> str:
        return ", ".join(self.items) or "none"
