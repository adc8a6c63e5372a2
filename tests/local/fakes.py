"""Puts fake services in the place of real ones, for a stack that is given `env`."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from sandmesh_checks.harness.stack import SERVICES


class FakeServices:
    def __init__(self, parent: Path, names: Iterable[str] = SERVICES) -> None:
        self.folder = parent / "fakes"
        self.folder.mkdir()
        shutil.copy(Path(__file__).with_name("fake_service.py"), self.folder)
        for name in names:
            module = f"import fake_service; fake_service.run({name!r})"
            (self.folder / f"sandmesh_{name}.py").write_text(module)
        self.env = {"PYTHONPATH": str(self.folder)}
        # The stack's, once it has a home.
        self.logs = self.folder

    def set_fault(self, name: str, text: str = "yes") -> None:
        (self.folder / name).write_text(text)

    def events(self) -> list[str]:
        text = "".join(log.read_text() for log in self.logs.glob("*.log"))
        found = re.findall(r"^event (\d+) (.*)", text, re.MULTILINE)
        return [event for _, event in sorted(found, key=lambda each: int(each[0]))]
