"""Starts a user's command, once. This is the one path, for `RunProcess` and `CreateProcess`."""

import asyncio

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_worker import limits
from sandmesh_worker.sandbox.lifecycle import Sandbox


def find_repeat(sandbox: Sandbox, key: StartKey) -> Process | None:
    """Returns the process that this request has already started, in any state of the sandbox."""
    record = sandbox.processes.started_by(key) if sandbox.has_processes else None
    return sandbox.processes.get(record.id) if record and record.confirmed else None


async def start(sandbox: Sandbox, process: Process, key: StartKey) -> Process:
    """Starts `process` unless `key` has started one. `WRONG_STATE` unless the sandbox runs."""
    if repeat := find_repeat(sandbox, key):
        return repeat
    await sandbox.policy.recall_secrets()
    await until_ready(sandbox)
    with sandbox.recorder.expecting(process, sandbox.record.env, sandbox.policy.secret_values):
        for name, value in sandbox.record.placeholders.items():
            if name not in process.env and name not in sandbox.record.env:
                process.env[name] = value
        async with sandbox.calling() as agent:
            return await agent.start_process(process, key)


async def until_ready(sandbox: Sandbox) -> None:
    """Waits for the orders in the sandbox's queue, and counts as activity."""
    # Before the wait, so that an idle action in the queue is refused.
    sandbox.status.touch()
    try:
        # A guest that is being started, woken or copied is not ready for commands.
        async with asyncio.timeout(limits.READY_WAIT_SECONDS):
            await sandbox.orders.drained()
    except TimeoutError:
        message = f"sandbox {sandbox.id} is not ready yet; try again"
        raise ServiceError(Reason.UNAVAILABLE, message) from None
