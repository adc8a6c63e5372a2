"""Runs a service's process: settings, logs, signals and exit status."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
from collections.abc import Awaitable, Callable
from typing import NoReturn, TypeVar

import structlog
import uvloop

from sandmesh_common.confinement.view import confine_if_asked
from sandmesh_common.errors import StartupError
from sandmesh_common.logs import configure_logs, ignore_stderr_errors
from sandmesh_common.settings import load_declared
from sandmesh_common.settings.telemetry import TelemetrySettings
from sandmesh_common.telemetry import calls, probes

# sysexits.h: a restart cannot help until someone changes the host or a setting.
EXIT_CONFIGURATION = 78

S = TypeVar("S", bound=TelemetrySettings)


def run_service(
    name: str, kind: type[S], main: Callable[[S], Awaitable[None]], *, job: bool = False
) -> NoReturn:
    """Runs `main`, with the settings that `kind` declares, until SIGTERM or SIGINT cancels it.

    A `StartupError` becomes the last line on standard error, and `EXIT_CONFIGURATION`.
    A `job` takes no calls, so it has no traces, and leaves the probes' port to its service.
    """
    os.umask(0o077)
    ignore_stderr_errors()
    status = 0
    try:
        settings = load_declared(kind)
        configure_logs(name, settings.log_level)
        # While still root, since the port may be below 1024.
        listener = None if job else probes.bind(settings.metrics_listen)
        confine_if_asked()
        with contextlib.nullcontext() if job else calls.tracing(name, settings):
            uvloop.run(_until_signalled(main, settings, listener))
    except* StartupError as errors:
        print(_first(errors), file=sys.stderr)
        status = EXIT_CONFIGURATION
    except* Exception as errors:
        structlog.get_logger().error("the service failed", exc_info=errors)
        status = 1
    sys.exit(status)


def _first(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


async def _until_signalled(
    main: Callable[[S], Awaitable[None]], settings: S, listener: socket.socket | None
) -> None:
    async def probed() -> None:
        async with probes.serve(listener):
            await main(settings)

    task = asyncio.ensure_future(probed())
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
