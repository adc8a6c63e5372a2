"""Runs tests in the lab, and reports each as a test of this run.

A module mirrors test files with one line:

    test_in_the_lab = mirror("tests/drivers/contract")

The lab boots once for that line, and runs whichever of the tests were selected.
"""

import json
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import pytest

from tests.lab.disks import CHECKOUT
from tests.lab.machine import BOOT_SECONDS, COMMAND_SECONDS, open_lab
from tests.lab.reporting import MARK

# Only these plugins, since importing the rest takes the emulator seconds.
PYTEST = [
    *(sys.executable, "-m", "pytest", "--disable-plugin-autoload", "-p", "no:cacheprovider"),
    *("-p", "pytest_asyncio.plugin", "-p", "pytest_timeout", "-q"),
]
LAST_OUTPUT_CHARACTERS = 6000


def mirror(
    *paths: str,
    timeout: int = COMMAND_SECONDS,
    quick: tuple[str, ...] = (),
    folders: Callable[[], list[Path]] = list,
):
    """`paths` are folders, files or test ids, from the top of the checkout.

    Tests are marked slow unless their ids start with one of `quick`.
    The lab also gets `folders`.
    """
    runs: list[tuple[int, str] | BaseException] = []

    def case(test: str):
        name = test.partition("::")[2]
        return pytest.param(test, id=name, marks=() if test.startswith(quick) else pytest.mark.slow)

    @pytest.mark.timeout(timeout + 3 * BOOT_SECONDS)
    @pytest.mark.parametrize("test", list(map(case, _collect(paths))))
    def mirrored(request, test: str) -> None:
        if not runs:
            selected = [
                item.callspec.params["test"]
                for item in request.session.items
                if getattr(item, "function", None) is mirrored
            ]
            try:
                runs.append(_run(selected, timeout, folders()))
            except Exception as error:
                runs.append(error)
        if isinstance(runs[0], BaseException):
            raise runs[0]
        if problem := problem_of(test, *runs[0]):
            pytest.fail(problem, pytrace=False)

    return mirrored


def problem_of(test: str, status: int, output: str) -> str | None:
    """`None` only if the test's setup, call and teardown all passed. A skip is no pass."""
    reports = defaultdict(dict)
    others = []
    for line in output.splitlines():
        if line.startswith(MARK) and line.endswith("}"):
            report = json.loads(line.removeprefix(MARK))
            reports[report["test"]][report["phase"]] = report
        elif line.strip():
            others.append(line)
    last_output = "\n".join(others)[-LAST_OUTPUT_CHARACTERS:]
    for phase in ("setup", "call", "teardown"):
        if (report := reports[test].get(phase)) is None:
            return f"its {phase} did not run; the lab's pytest ended with {status}:\n{last_output}"
        if report["outcome"] != "passed":
            return f"its {phase} {report['outcome']} in the lab:\n{report['details']}"
    outcomes = {report["outcome"] for phases in reports.values() for report in phases.values()}
    if status and outcomes == {"passed"}:
        return f"no test failed, but the lab's pytest ended with {status}:\n{last_output}"
    return None


def _collect(paths: tuple[str, ...]) -> list[str]:
    command = [*PYTEST, "--collect-only", *paths]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    tests = [line for line in done.stdout.partition("\n\n")[0].splitlines() if "::" in line]
    if done.returncode or not tests:
        raise RuntimeError(f"no tests for the lab in {paths}:\n{done.stdout}{done.stderr}")
    return tests


def _run(tests: list[str], timeout: int, folders: list[Path]) -> tuple[int, str]:
    with open_lab(folders) as lab:
        # By the lab's clock, and before the whole run is killed, so that a hang shows where it is.
        seconds = 0.8 * timeout / lab.slow_motion
        options = ["-p", "tests.lab.reporting", "--tb=short", f"--timeout={seconds}"]
        result = lab.run([*PYTEST, *options, *tests], timeout)
    return result.status, result.output
