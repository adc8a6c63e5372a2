"""How much a run measures."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Plan:
    """The number of samples and the sizes that a run uses."""

    rounds: int = 20
    # How many stand idle. Half as many are created at once, and a tenth as many forked.
    sandboxes: int = 100
    stream_mib: int = 48
    # On the disk of a working sandbox.
    data_mib: int = 1024

    @property
    def long_rounds(self) -> int:
        """The number of rounds for samples that take seconds each."""
        return max(1, self.rounds // 7)

    @property
    def burst(self) -> int:
        return max(1, self.sandboxes // 2)

    @property
    def children(self) -> int:
        return max(1, self.sandboxes // 10)
