"""What has changed on a sandbox's disk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Change:
    """One path that was added, modified or deleted."""

    path: str
    """Absolute. Bytes that are not UTF-8 appear as U+FFFD."""
    kind: Literal["added", "modified", "deleted"]
    type: Literal["file", "directory", "symlink", "fifo", "socket", "device"] = "file"
    """As it is now, or as it was if it is deleted. So is `size`."""
    size: int = 0
    aspects: Sequence[Literal["type", "content", "mode", "owner", "xattrs"]] = ()
    """What differs, if it is modified."""
    diff: str = ""
    """With `diff=True`, a unified diff in git's format. Empty if there is no text to show."""
    note: str = ""
    """What the diff leaves out, such as a binary file's content or a new owner."""
    escaped_path: str = ""
    """The exact path, percent-encoded. Only if it is not UTF-8."""


class Changes(list[Change]):
    """A list of changes, by path. If it is `truncated`, there may be more."""

    def __init__(
        self, changes: Iterable[Change] = (), *, truncated: bool = False, unflushed: bool = False
    ) -> None:
        super().__init__(changes)
        self.truncated = truncated
        self.unflushed = unflushed
        """Whether it is `truncated` because the guest did not flush its latest writes."""

    def __repr__(self) -> str:
        return f"Changes({super().__repr__()}, truncated={self.truncated})"

    @property
    def diff(self) -> str:
        """All of their diffs, as one patch."""
        return "".join(change.diff for change in self)
