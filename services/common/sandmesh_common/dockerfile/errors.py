"""Mistakes in a Dockerfile, which are collected so that one error reports them all."""

import contextlib
from collections.abc import Iterator

# An error's message is cut at 1,500 bytes. Past this, only the lines are listed.
_MAX_DESCRIBED_BYTES = 1200
_MAX_PROBLEM_LENGTH = 250
_MAX_LISTED_LINES = 30


class DockerfileError(ValueError):
    """One or more mistakes in a Dockerfile, each with its line number."""

    def __init__(self, line: int, problem: str, *more: tuple[int, str]) -> None:
        described, room, rest = [], _MAX_DESCRIBED_BYTES, []
        for number, text in ((line, problem), *more):
            sentence = f"Dockerfile line {number}: {text[:_MAX_PROBLEM_LENGTH]}".replace("\n", " ")
            room -= len(sentence.encode(errors="replace")) + 1
            if room >= 0:
                described.append(sentence)
            else:
                rest.append(str(number))
        if rest:
            listed = ", ".join(rest[:_MAX_LISTED_LINES]) + ", ..." * (len(rest) > _MAX_LISTED_LINES)
            described.append(f"and {len(rest)} more, on lines {listed}")
        super().__init__("\n".join(described))


class Problems(list[tuple[int, str]]):
    """The mistakes that have been found so far, each after its line number."""

    @contextlib.contextmanager
    def at(self, line: int) -> Iterator[None]:
        """Records a `ValueError` of the block, and goes on after it."""
        try:
            yield
        except ValueError as error:
            self.append((line, str(error)))

    def raise_any(self) -> None:
        if self:
            first, *more = sorted(dict.fromkeys(self), key=lambda problem: problem[0])
            raise DockerfileError(*first, *more)
