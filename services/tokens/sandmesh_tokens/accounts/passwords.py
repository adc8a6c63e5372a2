"""Argon2id hashes, computed off the event loop and a few at a time."""

import asyncio
import secrets
import unicodedata
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import argon2

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_tokens import limits

T = TypeVar("T")

# A hash records its own parameters, so these can rise later.
_HASHER = argon2.PasswordHasher(time_cost=2, memory_cost=19 * 1024, parallelism=1)


class Passwords:
    """Hashes and verifies passwords in a thread pool, with a bounded queue."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self._waiting = 0
        self._dummy_hash = _HASHER.hash(secrets.token_bytes())

    async def hash(self, password: str, *, field: str) -> str:
        """Checks a new password's length, and hashes it. Errors name `field`."""
        if not limits.MIN_PASSWORD_LENGTH <= len(password) <= limits.MAX_PASSWORD_LENGTH:
            raise ServiceError(
                Reason.INVALID_FIELD,
                f"{field} must have {limits.MIN_PASSWORD_LENGTH} to "
                f"{limits.MAX_PASSWORD_LENGTH} characters",
                field=field,
            )
        return await self._run(lambda: _HASHER.hash(_normalize(password)))

    async def matches(self, password_hash: str | None, password: str) -> bool:
        """Verifies a password.

        Takes as long without a hash, so that timing does not show which users exist.
        """
        if len(password) > limits.MAX_PASSWORD_LENGTH:
            return False
        try:
            await self._run(
                lambda: _HASHER.verify(password_hash or self._dummy_hash, _normalize(password))
            )
        except argon2.exceptions.VerifyMismatchError:
            return False
        return bool(password_hash)

    async def _run(self, job: Callable[[], T]) -> T:
        if self._waiting >= limits.MAX_WAITING_HASHES:
            raise ServiceError(Reason.RATE_LIMITED, "too many logins at once; try again")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, job)
        finally:
            self._waiting -= 1


def _normalize(password: str) -> str:
    """Applies NFKC, since keyboards differ in how they compose one accented letter."""
    return unicodedata.normalize("NFKC", password)
