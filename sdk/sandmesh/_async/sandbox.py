"""The handle on a sandbox, with its lifecycle. Its bases have its commands and its network."""

import contextlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Self

from google.protobuf.empty_pb2 import Empty

from sandmesh import _limits, _requests, records
from sandmesh._async import runtime
from sandmesh._async.connection import Connection
from sandmesh._async.creation import creating
from sandmesh._async.sandbox_commands import BASH, RunsCommands
from sandmesh._async.sandbox_network import HasNetwork
from sandmesh._convert import to_message, to_record
from sandmesh._requests import UNCHANGED, Seconds, Unchanged
from sandmesh._status import error_from_status
from sandmesh.errors import NotFoundError, SandmeshError
from sandmesh.v1 import (
    changes_pb2,
    sandboxes_pb2,
    sessions_pb2,
    snapshots_pb2,
)


class AsyncSandbox(RunsCommands, HasNetwork):
    """A handle on a sandbox. Each change returns when it has taken effect."""

    def __init__(
        self,
        connection: Connection,
        known: records.SandboxInfo | str,
        *,
        owned: bool = False,
        session: sessions_pb2.Session | None = None,
    ) -> None:
        super().__init__(connection, known, session)
        self._owned = owned

    def __repr__(self) -> str:
        return f"<AsyncSandbox {self.id}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AsyncSandbox) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if self._owned:
                await runtime.run_shielded(self.delete)
        except SandmeshError as failure:
            if error is None:
                raise
            error.add_note(f"sandbox {self.id} could not be deleted: {failure}")

    async def pause(self) -> None:
        """Stops execution and keeps memory resident."""
        await self._change(sandboxes_pb2.PauseSandboxRequest)

    async def suspend(self, *, disk_only: bool = False) -> None:
        """Saves memory, disk and output as a snapshot, and releases the VM.

        `disk_only` drops the memory and the running commands. Only `wake` then starts the sandbox,
        by booting its disk.
        """
        await self._change(sandboxes_pb2.SuspendSandboxRequest, disk_only=disk_only)

    async def wake(self, *, capacity_timeout: Seconds | None = None) -> None:
        """Resumes a paused or suspended sandbox.

        `capacity_timeout` is how long to wait for capacity before raising `CapacityError`.
        """
        await self._change(sandboxes_pb2.WakeSandboxRequest, capacity_timeout=capacity_timeout)

    async def restart(
        self,
        *,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        capacity_timeout: Seconds | None = None,
    ) -> None:
        """Boots the sandbox again from its disk. Memory and running commands are lost.

        It can change the size, and keeps the id and the files. A size that is refused leaves the
        sandbox as it was.

        Args:
            vcpus: The new number; unchanged by default.
            memory_mib: The new amount; unchanged by default.
            disk_mib: The new size of the writable disk, which cannot shrink.
            capacity_timeout: How long to wait for capacity before raising `CapacityError`.
        """
        size = _requests.drop_none(vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib)
        await self._change(
            sandboxes_pb2.RestartSandboxRequest,
            resources=size or None,
            capacity_timeout=capacity_timeout,
        )

    async def rollback(
        self, snapshot: str | records.Snapshot, *, capacity_timeout: Seconds | None = None
    ) -> None:
        """Gives the sandbox a snapshot's memory, running commands and files, and runs it.

        It keeps its id, its previews, and its current policy and secrets. Commands that began after
        the snapshot end as `lost`. If this fails, the sandbox is as it was.

        Args:
            snapshot: A snapshot, or its id or alias. It may be another sandbox's, of the same size.
            capacity_timeout: How long a suspended or failed sandbox waits for capacity.
        """
        await self._change(
            sandboxes_pb2.RollbackSandboxRequest,
            snapshot_id=snapshot.id if isinstance(snapshot, records.Snapshot) else snapshot,
            capacity_timeout=capacity_timeout,
        )
        # The snapshot may have the bash that this sandbox lacked.
        self._shell = BASH

    async def delete(self) -> None:
        """Deletes the sandbox in any state. One that is already gone is no error."""
        request = sandboxes_pb2.DeleteSandboxRequest(sandbox_id=self.id)
        with contextlib.suppress(NotFoundError):
            await self._connection.run_operation(request, Empty)

    async def fork(
        self,
        count: int | None = None,
        *,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        children: Sequence[records.ForkChild] | None = None,
        inherit_secrets: bool = False,
        capacity_timeout: Seconds | None = None,
    ) -> list["AsyncSandbox"]:
        """Copies the sandbox, with its memory and running commands, and returns the copies.

        If any child cannot be created, none is kept.

        Args:
            count: How many children; by default the length of `children`, or else 1.
            env: Added to the parent's, for every child. Only new commands see it.
            labels: Added to the parent's, for every child.
            children: What differs for each child.
            inherit_secrets: Gives the children the parent's secrets. Needs the `policy` scope.
            capacity_timeout: How long to wait for capacity before raising `CapacityError`.
        """
        request = to_message(
            sandboxes_pb2.ForkSandboxRequest,
            sandbox_id=self.id,
            count=count,
            env=env,
            labels=labels,
            children=children,
            inherit_secrets=inherit_secrets,
            capacity_timeout=capacity_timeout,
        )
        async with creating(self._connection, request) as operation:
            reply = await self._connection.wait_for_result(
                operation, sandboxes_pb2.ForkSandboxResponse
            )
            for result in reply.results:
                if result.HasField("error"):
                    raise error_from_status(result.error)
            return [
                AsyncSandbox(
                    self._connection, to_record(records.SandboxInfo, made), session=made.session
                )
                for made in (result.sandbox for result in reply.results)
            ]

    async def snapshot(
        self,
        alias: str | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        disk_only: bool = False,
    ) -> records.Snapshot:
        """Takes a snapshot of memory and disk, for `Client.create(snapshot=...)`.

        `alias` is a name that can stand for the snapshot's id. `ttl` deletes it after that long.
        `disk_only` leaves the memory out, so a sandbox that is made from it boots.
        """
        snapshot = {"sandbox_id": self.id, "alias": alias, "labels": labels, "ttl": ttl}
        request = to_message(
            snapshots_pb2.CreateSnapshotRequest, snapshot=snapshot | {"disk_only": disk_only}
        )
        reply = await self._connection.run_operation(request, snapshots_pb2.Snapshot)
        return to_record(records.Snapshot, reply)

    async def changes(
        self,
        since: str | records.Snapshot | None = None,
        diff: bool = False,
        *,
        paths: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        limit: int | None = None,
    ) -> records.Changes:
        """Lists what differs on disk from the template, or from the snapshot `since`.

        With `diff`, each text file has a unified diff. It looks only in `paths`, if there are any,
        and leaves out what a pattern in `exclude` matches, such as `.git` or `*.pyc`. Past `limit`
        changes, by default 10,000, the list is `truncated`. It wakes nothing.
        """
        request = to_message(
            changes_pb2.ListChangesRequest,
            sandbox_id=self.id,
            since=since.id if isinstance(since, records.Snapshot) else since,
            diff=diff,
            paths=paths,
            exclude=exclude,
            limit=limit,
        )
        reply = await self._connection.call(
            request, changes_pb2.ListChangesResponse, timeout=_limits.CHANGES_SECONDS
        )
        found = (to_record(records.Change, change) for change in reply.changes)
        return records.Changes(found, truncated=reply.truncated, unflushed=reply.unflushed)

    async def update(
        self,
        *,
        alias: str | Unchanged | None = UNCHANGED,
        labels: Mapping[str, str] | Unchanged = UNCHANGED,
        idle_timeout: Seconds | Unchanged = UNCHANGED,
        idle_action: records.IdleAction | Unchanged = UNCHANGED,
        wake_on_use: bool | Unchanged = UNCHANGED,
        ttl: Seconds | Unchanged | None = UNCHANGED,
        expire_time: datetime | Unchanged | None = UNCHANGED,
        run_timeout: Seconds | Unchanged | None = UNCHANGED,
        delete_on_run_timeout: bool | Unchanged = UNCHANGED,
        disk_only_on_run_timeout: bool | Unchanged = UNCHANGED,
        wake_on_use_run_timeout: Seconds | Unchanged | None = UNCHANGED,
        etag: str | None = None,
    ) -> records.SandboxInfo:
        """Changes the given fields, as in `Client.create`, and returns the new `info`.

        `labels` replaces them all, and `None` removes an alias or a time limit. With `info.etag` as
        `etag`, raises `ConflictError` if another change came first.
        """
        own = _requests.drop_unchanged(alias=alias, labels=labels)
        lifecycle = _requests.drop_unchanged(
            idle_timeout=idle_timeout,
            idle_action=idle_action,
            wake_on_use=wake_on_use,
            run_timeout=run_timeout,
            delete_on_run_timeout=delete_on_run_timeout,
            disk_only_on_run_timeout=disk_only_on_run_timeout,
            wake_on_use_run_timeout=wake_on_use_run_timeout,
            **_requests.expiry(ttl, expire_time),
        )
        if not own and not lifecycle:
            return await self.refresh()
        request = to_message(
            sandboxes_pb2.UpdateSandboxRequest,
            sandbox_id=self.id,
            sandbox=own | {"lifecycle": lifecycle or None},
            update_mask=_requests.field_mask([*own, *(f"lifecycle.{name}" for name in lifecycle)]),
            etag=etag,
        )
        self._set_info(await self._connection.call(request, sandboxes_pb2.Sandbox))
        return self.info

    async def usage(self) -> records.Usage:
        """Returns CPU, memory and disk use, measured from outside the guest."""
        request = sandboxes_pb2.GetUsageRequest(sandbox_id=self.id)
        return await self._connection.fetch(request, sandboxes_pb2.Usage, records.Usage)

    async def usage_samples(
        self, start: datetime | None = None, end: datetime | None = None
    ) -> list[records.UsageSample]:
        """Returns its use between two times, oldest first. By default, all that is kept.

        There is a sample for each 5 seconds of its last hour, and each minute of its last day.
        """
        request = to_message(
            sandboxes_pb2.ListUsageSamplesRequest,
            sandbox_id=self.id,
            start_time=start,
            end_time=end,
        )
        reply = await self._connection.call(request, sandboxes_pb2.ListUsageSamplesResponse)
        return [to_record(records.UsageSample, sample) for sample in reply.samples]
