"""Runs a program in a framework's own environment, which `scripts/setup --all-tests` makes.

It inherits the test run's network namespace, which has no route out, and none of its variables.
"""

import os
import subprocess
from pathlib import Path

from tests.support.programs import ROOT

_NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


class Environment:
    def __init__(self, name: str, home: Path, variables: dict[str, str]) -> None:
        self.programs = ROOT / ".tools" / "frameworks" / name / "bin"
        assert self.programs.is_dir(), f"{self.programs} is missing; run scripts/setup --all-tests"
        self.home = home
        self.variables = {
            "PATH": f"{self.programs}:{os.environ['PATH']}",
            "HOME": str(home),
            "PYTHONPATH": str(ROOT / "sdk"),
            **_NO_TELEMETRY,
            **variables,
        }

    def start(self, program: str, *arguments: object) -> subprocess.Popen[str]:
        return subprocess.Popen(
            # A test run that a script put in the background ignores Ctrl-C, and so would this.
            ["env", "--default-signal=INT", self.programs / program, *map(str, arguments)],
            cwd=self.home,
            env=self.variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )

    def run(self, program: str, *arguments: object, timeout: float = 280) -> str:
        """Gives all that the program printed, and fails unless it exits with 0."""
        with self.start(program, *arguments) as process:
            try:
                output, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired as late:
                raise AssertionError(f"it did not end:\n{(late.output or b'')[-8000:]}") from None
            finally:
                process.kill()
        assert process.returncode == 0, output[-20_000:]
        return output
