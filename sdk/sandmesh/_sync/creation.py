# Generated from sandmesh/_async/creation.py by scripts/generate. DO NOT EDIT.
"""Deletes the sandboxes of a failed or interrupted create or fork, so that none leaks."""

import contextlib
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from google.longrunning.operations_pb2 import Operation
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh import _limits
from sandmesh._sync import runtime
from sandmesh._sync.builds import call_when_built
from sandmesh._sync.connection import Connection
from sandmesh.errors import NotFoundError, SandmeshError, UnavailableError
from sandmesh.v1 import operations_pb2, sandboxes_pb2


@contextlib.contextmanager
def creating(
    connection: Connection, request: Any, on_log: Callable[[str], object] | None = None
) -> Iterator[Operation]:
    """Starts a create or a fork, and deletes its sandboxes if the block raises."""
    operation = None
    # With `on_log` the first call does not wait, so that a build's log shows from its start.
    if not on_log:
        request.wait.FromSeconds(int(_limits.OPERATION_WAIT_SECONDS))
    try:
        operation = call_when_built(connection, request, Operation, on_log)
        yield operation
    except BaseException as error:
        if operation is not None or may_have_arrived(connection, error):
            runtime.run_shielded(partial(_delete_created, connection, request, operation, error))
        raise


def may_have_arrived(connection: Connection, error: BaseException) -> bool:
    """Whether a request that ended in `error`, with no answer, can have taken effect."""
    if isinstance(error, SandmeshError):
        return isinstance(error, UnavailableError) and connection.management.was_reached
    # With a key, nothing else is sent before the exchange has been answered.
    return connection.management.was_reached or not connection.config.api_key


def _delete_created(
    connection: Connection, request: Message, operation: Operation | None, cause: BaseException
) -> None:
    deadline = time.monotonic() + min(_limits.CLEAN_UP_SECONDS, max(connection.retry_timeout, 1))
    try:
        if operation is None:
            # The request id is the same, so this only asks what the first attempt made.
            request.ClearField("wait")
            operation = connection.call(request, Operation, deadline=deadline)
        made = operations_pb2.OperationMetadata.FromString(operation.metadata.value)
        is_fork = isinstance(request, sandboxes_pb2.ForkSandboxRequest)
        deletions = []
        for sandbox_id in made.child_ids if is_fork else [made.sandbox_id]:
            delete = sandboxes_pb2.DeleteSandboxRequest(sandbox_id=sandbox_id)
            with contextlib.suppress(NotFoundError):
                deletions.append(connection.call(delete, Operation, deadline=deadline))
    except SandmeshError as error:
        # An error about its template's build means that no sandbox was made.
        if "build_id" not in error.metadata:
            cause.add_note(f"a sandbox may be left behind: {error}")
        return
    # An accepted delete always proceeds. Waiting for it frees the aliases for the caller's retry.
    with contextlib.suppress(SandmeshError):
        for deletion in deletions:
            connection.wait_for_result(deletion, Empty, deadline=deadline)
