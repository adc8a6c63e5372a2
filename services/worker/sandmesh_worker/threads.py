"""Helpers for work that must not be cancelled halfway, or that changes its thread for good."""

import asyncio
import ctypes
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

CLONE_NEWNET = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


async def to_completion(work: Awaitable[T]) -> T:
    """Awaits `work`, and defers any cancellation until it ends, so no clean-up overtakes it."""
    future = asyncio.ensure_future(work)
    cancellation = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation:
        raise cancellation from (None if future.cancelled() else future.exception())
    return future.result()


async def in_own_thread(work: Callable[[], T]) -> T:
    """Runs `work` in a thread that ends with it, and so takes its namespace and filters along."""
    executor = ThreadPoolExecutor(1, "vmm")
    try:
        return await to_completion(asyncio.get_running_loop().run_in_executor(executor, work))
    finally:
        executor.shutdown(wait=False)


def call_libc(name: str, *arguments: object) -> None:
    if getattr(_libc, name)(*arguments) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")


def enter_network_namespace(path: Path | None) -> None:
    """Moves the calling thread, and what it then starts. Without a path, to an empty namespace."""
    if path is None:
        call_libc("unshare", CLONE_NEWNET)
        return
    with open(path, "rb") as namespace:
        call_libc("setns", namespace.fileno(), CLONE_NEWNET)
