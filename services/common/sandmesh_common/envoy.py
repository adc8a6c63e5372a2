"""Runs Envoy as an unprivileged child that ends with its service."""

import asyncio
import contextlib
import importlib.util
import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import structlog

from sandmesh_common.errors import StartupError

log = structlog.get_logger()

RESTART_DELAY_SECONDS = 0.2
STOP_SECONDS = 2.0
# A `StringMatcher` for `Upgrade: TLS/1.2`, which Apache HttpClient sends with plain requests. A
# server may ignore that offer (RFC 2817), but Envoy would refuse the request.
TLS_UPGRADE_OFFER: dict[str, Any] = {"prefix": "TLS/", "ignore_case": True}
# Its lines go into the service's log. `%j` is the message, escaped for JSON.
_LOG_FORMAT = '{"event": "%j", "service": "envoy", "level": "%l", "timestamp": "%Y-%m-%dT%T.%f%z"}'


def envoy_binary() -> Path:
    spec = importlib.util.find_spec("envoy")
    if spec is None or spec.origin is None:
        raise StartupError("Envoy is missing: install sandmesh with its [server] extra")
    return Path(spec.origin).parent / "_bin" / "envoy"


async def keep_envoy_running(
    bootstrap: Path,
    *,
    uid: int | None,
    concurrency: int,
    on_exit: Callable[[], None] = lambda: None,
) -> None:
    """Runs Envoy until cancelled, and starts it again whenever it ends.

    Without a `uid`, it runs as the caller.
    """
    while True:
        async with _envoy(bootstrap, uid, concurrency) as process:
            status = await process.wait()
        log.warning("envoy ended; starting it again", status=status)
        on_exit()
        await asyncio.sleep(RESTART_DELAY_SECONDS)


@contextlib.asynccontextmanager
async def _envoy(
    bootstrap: Path, uid: int | None, concurrency: int
) -> AsyncIterator[asyncio.subprocess.Process]:
    user = (f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--bounding-set=-all")
    # By descriptor, because the installation may be in a folder that `uid` cannot enter.
    binary = os.open(envoy_binary(), os.O_RDONLY)
    try:
        process = await asyncio.create_subprocess_exec(
            *("setpriv", *(() if uid is None else user), "--no-new-privs"),
            *("--inh-caps=-all", "--pdeathsig=KILL", "--"),
            *(f"/proc/self/fd/{binary}", "--config-path", str(bootstrap)),
            *("--concurrency", str(concurrency), "--disable-hot-restart"),
            *("--drain-strategy", "immediate"),
            *("--log-level", "error", "--log-format", _LOG_FORMAT),
            stdin=asyncio.subprocess.DEVNULL,
            pass_fds=[binary],
            env={"PATH": os.environ.get("PATH", os.defpath)},
            cwd="/",
        )
    finally:
        os.close(binary)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
            try:
                await asyncio.wait_for(process.wait(), STOP_SECONDS)
            except TimeoutError:
                process.kill()
                await process.wait()
