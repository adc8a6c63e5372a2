"""The tools that read, write, edit and list files."""

import base64
from collections.abc import Hashable

from pydantic import Field

from sandmesh import FileInfo
from sandmesh.errors import InvalidArgumentError
from sandmesh.mcp import edits, limits, text
from sandmesh.mcp.calls import Answer, Call, with_notes
from sandmesh.mcp.tools.base import (
    Context,
    Encoding,
    GuestPath,
    Offset,
    SandboxId,
    Tool,
    Work,
    page,
)


class ReadFile(Work):
    """Read a file in a sandbox. Of a long file you get one part, and the offset of the next."""

    name = "read_file"
    read_only = True

    sandbox_id: SandboxId
    path: GuestPath
    offset: Offset = 0
    encoding: Encoding = "text"

    async def call(self, context: Context, call: Call) -> Answer:
        files = context.sandboxes.get(self.sandbox_id).files
        # Read one byte more, to learn whether there is more.
        length = context.output_bytes + 1
        data = await files.read(self.path, offset=self.offset, length=length, max_bytes=length)
        part = text.first(data, context.output_bytes)
        following = self.offset + len(part) if len(part) < len(data) else None
        return page(self.name, part, self.offset, following, self.encoding)


class _Change(Work):
    destructive = True

    sandbox_id: SandboxId
    path: GuestPath

    def queue(self) -> Hashable:
        """A model may send several edits at once, and a file has many names."""
        return self.sandbox_id, "files"


class WriteFile(_Change):
    """Create a file in a sandbox, or replace the whole of one. Missing directories are made."""

    name = "write_file"

    content: str = Field(max_length=limits.MAX_WRITE_CHARACTERS)
    encoding: Encoding = "text"

    async def call(self, context: Context, call: Call) -> Answer:
        files = context.sandboxes.get(self.sandbox_id).files
        try:
            data = self.content.encode()
            if self.encoding == "base64":
                data = base64.b64decode(b"".join(data.split()), validate=True)
        except ValueError as error:
            raise InvalidArgumentError(f"content is not valid {self.encoding}: {error}") from None
        await files.write(self.path, data, parents=True)
        return {"bytes_written": len(data)}


class EditFile(_Change):
    """Replace one piece of a file's text. old_text must be in the file exactly once; otherwise
    nothing changes. The rest of the file, its mode and its line endings are kept: write plain
    newlines, also for a file with CRLF."""

    name = "edit_file"

    old_text: str = Field(min_length=1, max_length=limits.MAX_WRITE_CHARACTERS)
    new_text: str = Field(max_length=limits.MAX_WRITE_CHARACTERS)

    async def call(self, context: Context, call: Call) -> Answer:
        files, most = context.sandboxes.get(self.sandbox_id).files, limits.MAX_EDIT_BYTES
        data = await files.read(self.path, length=most + 1, max_bytes=most + 1)
        if len(data) > most:
            raise InvalidArgumentError(f"the file is over {most >> 20} MiB; edit it with a command")
        edited, line = edits.replace_once(data, self.old_text.encode(), self.new_text.encode())
        await files.write(self.path, edited)
        return {"line": line, "bytes_written": len(edited)}


class ListFiles(Work):
    """List a directory by name, hidden files included. Of a long one you get one part, and the
    offset of the next. To search a tree, run `find` or `grep -r`."""

    name = "list_files"
    read_only = True

    sandbox_id: SandboxId
    path: GuestPath = "."
    offset: int = Field(0, ge=0, description="How many entries to skip.")

    async def call(self, context: Context, call: Call) -> Answer:
        files = context.sandboxes.get(self.sandbox_id).files
        entries: list[Answer] = []
        skipped, room = 0, context.output_bytes
        async for info in files.scan(self.path):
            if skipped < self.offset:
                skipped += 1
                continue
            room -= limits.ENTRY_BYTES + len(f"{info.name}{info.link_target}".encode())
            if entries and room < 0:
                following = skipped + len(entries)
                more = f"There are more. Call {self.name} again with offset={following}."
                return with_notes({"entries": entries, "next_offset": following}, more)
            entries.append(_entry(info))
        return {"entries": entries}


def _entry(info: FileInfo) -> Answer:
    entry: Answer = {"name": text.quoted(info.name), "type": info.type}
    if info.type == "symlink":
        return entry | {"target": text.quoted(info.link_target)}
    return entry | {"size": info.size} if info.type == "file" else entry


TOOLS: tuple[type[Tool], ...] = (ReadFile, WriteFile, EditFile, ListFiles)
