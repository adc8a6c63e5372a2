"""The tools that take checkpoints, roll back to them, and show what has changed."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import Field

from sandmesh.mcp import limits, text
from sandmesh.mcp.calls import Answer, Call, with_notes
from sandmesh.mcp.tools.base import Context, SandboxId, Tool, Work
from sandmesh.records import Change

CheckpointId = Annotated[str, Field(description="From create_checkpoint.")]


class CreateCheckpoint(Work):
    """Save a sandbox's files, memory, shells and variables as they are now. Do so before a step
    that you may want to undo with rollback, or to review with show_changes."""

    name = "create_checkpoint"

    sandbox_id: SandboxId
    description: str = Field(
        "", max_length=limits.MAX_SUMMARY_CHARACTERS, description="Shown by list_sandboxes."
    )

    async def call(self, context: Context, call: Call) -> Answer:
        box = context.sandboxes.get(self.sandbox_id)
        return {"checkpoint_id": (await context.checkpoints.create(box, self.description)).id}


class Rollback(Work):
    """Return a sandbox to a checkpoint, its own or another sandbox's. Every later change to its
    files, memory and processes is lost. It keeps its id, and the checkpoint can be used again.
    What was sent over the network is not undone."""

    name = "rollback"
    destructive = True

    sandbox_id: SandboxId
    checkpoint_id: CheckpointId

    async def call(self, context: Context, call: Call) -> Answer:
        box = context.sandboxes.get(self.sandbox_id)
        await box.rollback(context.checkpoints.get(self.checkpoint_id).id)
        return {"sandbox_id": box.id, "rolled_back_to": self.checkpoint_id}


class DeleteCheckpoint(Work):
    """Delete a checkpoint, to make room for another. No sandbox is changed."""

    name = "delete_checkpoint"
    destructive = True

    checkpoint_id: CheckpointId

    async def call(self, context: Context, call: Call) -> Answer:
        await context.checkpoints.delete(self.checkpoint_id)
        return {"deleted": self.checkpoint_id}


class ShowChanges(Work):
    """List the files that were added, modified or deleted in a sandbox, with a unified diff of
    each text file. It needs no git, and reads the disk from outside the sandbox."""

    name = "show_changes"
    read_only = True

    sandbox_id: SandboxId
    checkpoint_id: str | None = Field(
        None, description="Since this checkpoint. By default, since the sandbox's template."
    )
    diff: bool = Field(True, description="False gives only the paths.")
    paths: list[str] = Field([], description="Only in these absolute paths.")
    exclude: list[str] = Field([], description="Patterns to leave out, such as .git or *.pyc.")

    async def call(self, context: Context, call: Call) -> Answer:
        box, room = context.sandboxes.get(self.sandbox_id), context.output_bytes
        since = (
            None if self.checkpoint_id is None else context.checkpoints.get(self.checkpoint_id).id
        )
        changes = await box.changes(
            since, self.diff, paths=self.paths, exclude=self.exclude, limit=limits.MAX_CHANGES
        )
        listed = _fitting(changes, room)
        diffs = [change.diff.encode(errors="backslashreplace") for change in listed]
        entries = [*map(_entry, listed, diffs, text.shares(diffs, room))]
        notes = []
        if len(listed) < len(changes) or (changes.truncated and not changes.unflushed):
            total = f"{len(changes)}{' or more' * changes.truncated}"
            notes.append(f"Only the first {len(listed)} of {total} changes are listed.")
        if notes or sum(map(len, diffs)) > room:
            notes.append("To see what is left out, narrow it with paths or exclude.")
        if changes.unflushed:
            notes.append("The sandbox did not flush its writes, so the latest may be missing.")
        return with_notes({"changes": entries}, *notes)


def _fitting(changes: Sequence[Change], room: int) -> Sequence[Change]:
    """The first changes, as many as can be listed in `room` bytes, and at least one."""
    for count, change in enumerate(changes):
        room -= limits.ENTRY_BYTES + len(f"{change.path}{change.note}".encode())
        if count and room < 0:
            return changes[:count]
    return changes


def _entry(change: Change, diff: bytes, share: int) -> Answer:
    entry = {"path": text.quoted(change.path), "kind": change.kind, "type": change.type}
    entry |= {"diff": text.shortened(diff, share)} if diff else {}
    return with_notes(entry, text.quoted(change.note))


TOOLS: tuple[type[Tool], ...] = (CreateCheckpoint, Rollback, DeleteCheckpoint, ShowChanges)
