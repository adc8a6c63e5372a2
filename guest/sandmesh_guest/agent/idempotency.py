"""Idempotency records: the keys of recent requests, so that a retry is not applied twice."""


class RecentKeys:
    """A set that holds only the last `size` keys added."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._keys: dict[object, None] = {}

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def add(self, key: object) -> None:
        self._keys[key] = None
        if len(self._keys) > self._size:
            del self._keys[next(iter(self._keys))]
