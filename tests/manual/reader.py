"""Follows a page as its reader would, block by block, against a real stack.

An `sh` block is typed into one shell, and a `python` block into one Python session, unless its
first line is a comment that names a file to save it as. A `text` block is what the block before
it prints; without one, that block must print nothing. Any other block fails the test.
"""

import contextlib
import json
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from sandmesh_checks.harness.stack import Stack
from tests.kubernetes.manual import Shell, open_shell
from tests.manual.pages import Block, blocks
from tests.manual.printed import matches
from tests.support.programs import ROOT

# Runs each line of its input, a block in JSON, and then prints its argument.
_SESSION = """
import json, sys

names = {"__name__": "__main__"}
for line in sys.stdin:
    exec(json.loads(line), names)
    print(sys.argv[1])
"""
# The tests are root already, and the real sudo would drop the variables that name their stack.
_FAKE_SUDO = 'sudo() { "$@"; }'
# The real one needs package indexes. `scripts/test` has run it before any test.
_FAKE_SETUP = "#!/bin/sh\n"


def steps(page: Path, stand_ins: Mapping[str, str]) -> list[tuple[Block, str]]:
    """Each block that runs, with what the page says that it prints."""
    found = blocks(page)
    for old, new in stand_ins.items():
        assert any(old in block.text for block in found), f"{page.name} no longer has {old!r}"
        found = [replace(block, text=block.text.replace(old, new)) for block in found]
    paired = []
    while found:
        block = found.pop(0)
        assert block.language in ("sh", "python"), f"nothing runs {page.name}:{block.line}"
        paired.append((block, found.pop(0).text if found and found[0].language == "text" else ""))
    return paired


class Reader:
    def __init__(self, clone: Path, shell: Shell, session: subprocess.Popen, mark: str) -> None:
        self.clone, self._shell, self._session, self._mark = clone, shell, session, mark

    def follow(self, page: Path, stand_ins: Mapping[str, str], failing: Sequence[str] = ()) -> None:
        """`stand_ins` replaces text that a sealed test cannot use as it is, such as a host's name.

        `failing` lists the commands that the page means to fail.
        """
        log = self.clone.parent / "failed"
        log.write_text("")
        self._shell.run(f"trap 'echo \"$BASH_COMMAND\" >> {log}' ERR")
        for block, shown in steps(page, stand_ins):
            printed = self.type(block)
            where = f"{page.name}:{block.line} printed:\n{printed}"
            assert set(log.read_text().splitlines()) <= set(failing), where
            assert matches(shown, printed), f"{where}\nbut the page says:\n{shown}"
        assert log.read_text().splitlines() == list(failing)

    def type(self, block: Block) -> str:
        """Returns all that the block printed."""
        if block.language == "sh":
            return self._shell.attempt(block.text)[1]
        if name := re.match(r"# (\w+\.py)\n", block.text):
            return self._shell.run(f"printf %s {shlex.quote(block.text)} > {name[1]}")
        print(json.dumps(block.text), file=self._session.stdin, flush=True)
        printed = ""
        while self._mark not in printed:
            line = self._session.stdout.readline()
            assert line, f"the block at line {block.line} ended Python:\n{printed}"
            printed += line
        return printed.partition(self._mark)[0]


@contextlib.contextmanager
def open_reader(stack: Stack, folder: Path, variables: Mapping[str, str]) -> Iterator[Reader]:
    """The reader works in a folder with the parts of a clone that the pages use."""
    clone, mark = folder / "clone", secrets.token_hex()
    environment = stack.env | dict(variables)
    with (
        open_shell(clone, environment) as shell,
        subprocess.Popen(
            [sys.executable, "-u", "-c", _SESSION, mark],
            cwd=clone,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as session,
    ):
        try:
            for name in ("examples", "scripts"):
                shutil.copytree(ROOT / name, clone / name, ignore=lambda *_: ["node_modules"])
            (clone / "scripts" / "setup").write_text(_FAKE_SETUP)
            settings = [f"{n}={v}" for n, v in environment.items() if n.startswith("SANDMESH_")]
            shell.run(f"{shlex.join(['export', *settings])}; {_FAKE_SUDO}")
            yield Reader(clone, shell, session, mark)
        finally:
            session.kill()
