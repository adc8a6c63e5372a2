"""What one sandbox must hold, and the calls that change and check that."""

import copy
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from sandmesh import Sandbox
from sandmesh_checks.harness.counter import Counter

# The state of a sandbox that a crash met in the middle of an operation.
UNKNOWN = "unknown"


class Lost(AssertionError):
    """Something that was acknowledged is gone. No crash excuses that."""


@dataclass(eq=False)
class Tracked:
    box: Sandbox
    state: str = "running"
    # How many crashes had hit it when its last operation began, and when that ended.
    crashes_before: int = 0
    crashes_after: int = 0
    counter: Counter | None = None
    count: int = 0
    # Each of these has more than one possibility only after a change that got no answer.
    runs: frozenset[int] = frozenset([0])
    files: dict[str, frozenset[str | None]] = field(default_factory=dict)

    def frozen(self) -> "Tracked":
        """What a snapshot of it has now."""
        return replace(self, counter=copy.copy(self.counter), files=dict(self.files))

    def copied_into(self, box: Sandbox) -> "Tracked":
        return replace(self.frozen(), box=box, state="running")

    def run(self) -> None:
        """A command that lasts long enough for kills to land in it."""
        expected = {runs + 1 for runs in self.runs}
        self.runs |= expected
        seen = self.box.run("echo >> ~/runs; echo began; sleep 0.3; wc -l < ~/runs").text
        assert seen in [f"began\n{runs}\n" for runs in expected], f"run {expected} printed {seen!r}"
        self.runs, self.state = frozenset([int(seen.split()[1])]), "running"

    def count_on(self) -> None:
        if self.counter is None:
            self.counter = Counter.start(self.box)
        elif self.counter.box != self.box:
            self.counter = self.counter.copied_into(self.box)
        seen = self.counter.next()
        assert seen == self.count + 1, f"counted {seen} after {self.count}"
        self.count, self.state = seen, "running"

    def write(self, name: str, content: bytes) -> None:
        self._change(name, content, lambda: self.box.files.write(f"kept-{name}", content))

    def remove(self, name: str) -> None:
        self._change(name, None, lambda: self.box.files.remove(f"kept-{name}", missing_ok=True))

    def write_and_sync(self, name: str, word: str, lines: int) -> None:
        script = f"yes {word} | head -n {lines} > new; sync new && mv new kept-{name} && sync ."

        def run() -> None:
            result = self.box.run(script)
            assert result.exit_code == 0, f"a write in the guest failed: {result.stderr!r}"

        self._change(name, f"{word}\n".encode() * lines, run)

    def restart(self) -> None:
        """Gives up its memory, with all that it had not flushed."""
        self.state = UNKNOWN
        self.box.restart()
        self.box.run("rm -f ~/runs ~/counts")
        self.counter, self.count, self.runs = None, 0, frozenset([0])
        self.state = "running"
        self.check_files()

    def check_files(self) -> None:
        listed = self.box.run("find . -maxdepth 1 -name 'kept-*' -exec md5sum {} +")
        assert listed.exit_code == 0, f"its files cannot be read: {listed.stderr!r}"
        lines = (line.split("  ./kept-") for line in listed.text.splitlines())
        found = {name: digest for digest, name in lines}
        for name in found.keys() | self.files.keys():
            allowed = self.files.get(name, {None})
            if found.get(name) not in allowed:
                raise Lost(f"file {name} is {found.get(name)}, and not in {set(allowed)}")
        self.state = "running"

    def check(self) -> None:
        self.count_on()
        self.run()
        self.check_files()
        seen = self.counter.on_disk()
        assert seen == list(range(1, self.count + 1)), f"its disk has {seen} after {self.count}"

    def _change(self, name: str, content: bytes | None, call: Callable[[], object]) -> None:
        digest = None if content is None else hashlib.md5(content).hexdigest()
        self.files[name] = self.files.get(name, frozenset([None])) | {digest}
        call()
        self.files[name], self.state = frozenset([digest]), "running"
