"""A counter in a guest process's memory, which shows that the process survived."""

from sandmesh import Process, Sandbox
from sandmesh_checks.harness.failure import Failure

# Each count is also appended to a file, and never synced.
SCRIPT = 'n=0; while read -r _; do n=$((n + 1)); echo "$n" >> ~/counts; echo "$n"; done'


class Counter:
    """A process in a sandbox that counts up by one on each `next`."""

    def __init__(self, box: Sandbox, process: Process, offset: int = 0) -> None:
        self.box = box
        self.process = process
        self._offset = offset

    @classmethod
    def start(cls, box: Sandbox) -> "Counter":
        return cls(box, box.start(["sh", "-c", SCRIPT]))

    def copied_into(self, child: Sandbox) -> "Counter":
        """The same counter in a fork of its sandbox."""
        return Counter(child, child.process(self.process.id), self._offset)

    def next(self) -> int:
        self.process.write(b"\n")
        line = b""
        for chunk in self.process.output(offset=self._offset, timeout=120):
            line += chunk.data
            if line.endswith(b"\n"):
                self._offset += len(line)
                return int(line)
        raise Failure(f"the counter ended: {self.process.wait()}")

    def on_disk(self) -> list[int]:
        return [int(line) for line in self.box.run("cat ~/counts").text.split()]
