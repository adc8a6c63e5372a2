"""An unmodified E2B SDK in a process of its own, which sees no other package."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support.programs import ROOT, program

VERSIONS = sorted(pins.stem for pins in (Path(__file__).parent / "sdks").glob("*.txt"))
URLS = {"E2B_API_URL", "E2B_SANDBOX_URL"}


def e2b_variables(stack, *, urls: bool = True) -> dict[str, str]:
    """Without `urls`, an SDK has only `E2B_DOMAIN`. With neither, it calls the hosted service."""
    printed = stack.cli("env", "--e2b", "--json", env={"HOME": str(stack.home)})
    variables = json.loads(printed.stdout)
    assert all("//127.0.0.1:" in variables[name] for name in URLS)
    assert variables["E2B_DOMAIN"].startswith("e2b.localhost:")
    return {name: value for name, value in variables.items() if urls or name not in URLS}


def run_program(variables: dict[str, str], name: str, *arguments: str) -> None:
    """Runs a file of `programs/` with the newest SDK of its language. It must print `passed`."""
    path = Path(__file__).with_name("programs") / name
    interpreter = [program("node")] if path.suffix == ".cjs" else [sys.executable, "-S"]
    folders = {
        "PYTHONPATH": str(ROOT / ".tools" / "e2b" / VERSIONS[-1]),
        "NODE_PATH": str(ROOT / ".tools" / "node" / "node_modules"),
    }
    result = subprocess.run(
        [*interpreter, path, *arguments],
        env={"PATH": os.environ["PATH"], **folders, **variables},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (result.returncode, result.stdout) == (0, "passed\n"), result.stderr


class Sdk:
    def __init__(self, variables: dict[str, str], version: str, kind: str) -> None:
        folder = ROOT / ".tools" / "e2b" / version
        assert folder.is_dir(), f"{folder} is missing; run scripts/setup --tests"
        self._process = subprocess.Popen(
            [sys.executable, "-S", Path(__file__).with_name("scenarios.py"), version, kind],
            env={"PATH": os.environ["PATH"], "PYTHONPATH": str(folder), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def play(self, scenario: str) -> None:
        print(scenario, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        assert answer, "the SDK's process has ended"
        if failure := json.loads(answer):
            raise AssertionError(failure)

    def close(self) -> None:
        with self._process:
            try:
                self._process.communicate(timeout=60)
            finally:
                self._process.kill()
