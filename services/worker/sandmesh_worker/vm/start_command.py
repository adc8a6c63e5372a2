"""Runs a template's service, start command and warm-up cell, and waits until they are ready."""

import asyncio
from contextlib import suppress

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_guest.kernels import WARM_UP_LABEL
from sandmesh_worker import limits
from sandmesh_worker.guest import repls
from sandmesh_worker.guest.commands import Commands, tool
from sandmesh_worker.storage.assets import Start, Template


def probes(start: Start) -> list[tuple[str, Process]]:
    """The readiness probes, each with the message for its failure."""
    found, port = [], start.ready_port
    if start.ready_path:
        url = f"http://127.0.0.1:{port}{start.ready_path}"
        get = tool("wget", "-q", "-Y", "off", "-O", "/dev/null", url)
        found.append((f"GET {start.ready_path} on port {port} fails", get))
    elif port:
        listening = f":{port:04X} 0*:0000 0A"
        search = tool("grep", "-qs", listening, "/proc/net/tcp", "/proc/net/tcp6")
        found.append((f"nothing listens on port {port}", search))
    for _, probe in found:
        probe.timeout.FromSeconds(limits.READY_PROBE_SECONDS)
    if start.ready_argv:
        # It may do its own waiting, and one that hangs is still tried again.
        command = Process(argv=start.ready_argv)
        command.timeout.FromSeconds(max(limits.READY_PROBE_SECONDS, int(start.ready_seconds / 2)))
        found.append(("its readiness command fails", command))
    return found


async def bring_up(commands: Commands, template: Template) -> None:
    """Starts what runs in each of a template's sandboxes, or raises `START_FAILED`."""
    if template.service:
        service = Process(argv=template.service, user="0:0", cwd="/")
        service.timeout.FromSeconds(limits.SERVICE_SECONDS)
        result = await commands.read(await commands.start(service))
        if not result.succeeded:
            raise ServiceError(Reason.START_FAILED, f"{template.service[0]} {result}")
    if template.start:
        await _run_until_ready(commands, template.start)


async def warm_up_kernel(commands: Commands, template: Template) -> None:
    """Runs the template's warm-up cell, so that its boot snapshot has a kernel that is ready.

    It is only for speed, so a failure is left for the first real cell to report.
    """
    if code := template.labels.get(WARM_UP_LABEL):
        process = repls.cell(code)
        process.id = new_id("prc")
        process.timeout.FromSeconds(limits.SERVICE_SECONDS)
        try:
            await commands.agent.start_process(process, warm_up=True)
        except ServiceError as error:
            if error.reason in (Reason.PROCESS_NOT_STARTED, Reason.INVALID_FIELD):
                return
            raise
        # The agent's own limits end it sooner, unless the guest is hostile.
        with suppress(TimeoutError):
            async with asyncio.timeout(2 * limits.SERVICE_SECONDS):
                await commands.read(process.id)


async def _run_until_ready(commands: Commands, start: Start) -> None:
    try:
        process_id = await commands.start(Process(argv=start.argv))
        problem = await _until_ready(commands, process_id, start)
    except ServiceError as error:
        if error.reason is not Reason.PROCESS_NOT_STARTED:
            raise
        raise ServiceError(Reason.START_FAILED, f"the start command: {error.message}") from None
    result = await commands.read(process_id, follow=False)
    if problem or (result.outcome.kind and not result.succeeded):
        lead = f"{problem} after {start.ready_seconds:g}s; " if problem else ""
        raise ServiceError(Reason.START_FAILED, f"{lead}the start command {result}")


async def _until_ready(commands: Commands, process_id: str, start: Start) -> str:
    """Returns what was still wrong when the time was up. A command may exit and leave a daemon."""
    problem = ""
    try:
        async with asyncio.timeout(start.ready_seconds):
            for problem, probe in probes(start):  # noqa: B007
                while not (await commands.run(probe)).succeeded:
                    process = commands.processes.get(process_id)
                    ended_well = process.outcome.HasField("exit_code") and (
                        not process.outcome.exit_code
                    )
                    if process.HasField("outcome") and not ended_well:
                        return ""
                    await asyncio.sleep(limits.READY_PROBE_EVERY_SECONDS)
    except TimeoutError:
        return problem
    return ""
