"""What differs between one kind of interpreter and another."""

from collections.abc import Mapping
from typing import Protocol

from sandmesh_guest.v1 import agent_pb2 as wire

# Names, and their new values. None unsets.
Changes = dict[str, str | None]


class Dialect(Protocol):
    """Makes the files and the lines that an interpreter understands.

    The interpreter prints `done-0 0` when it is ready, and `done-N STATUS` after call N, whose
    pipes are `N.0`, `N.1` and so on in its folder.
    """

    # What users call it.
    noun: str
    # The programs to try, in order, and what to do if there is none.
    programs: tuple[str, ...]
    advice: str
    # By a program's name, the arguments that only it takes.
    options: Mapping[str, tuple[str, ...]]
    pipes: int
    # The signals that interrupt a call.
    signals: tuple[int, ...]
    # Whether a call that is being stopped gets time to tidy up. Otherwise its children are killed.
    patient: bool

    def set_up(self) -> tuple[list[str], bytes]:
        """Writes the program's files, and returns its arguments and its first input."""

    def request(self, number: int, start: wire.Start, changes: Changes, sandbox: str) -> bytes:
        """Writes a call's file, which is named by its number, and returns the input for it."""

    def interrupt(self, number: int) -> list[bytes]:
        """Prepares for `signals`, and returns input to send after them, a piece at a time."""

    def finish(self, status: int) -> None:
        """Tidies up after a call."""

    def saved_state(self) -> bool:
        """Whether an interpreter that has exited left its state for the next."""
