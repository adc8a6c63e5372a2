"""Runs the programs in examples/ against a stack."""

import subprocess
import sys

from tests.support.programs import ROOT

EXAMPLES = ROOT / "examples"


def start(stack, example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, env=stack.env, text=True, bufsize=1, **pipes)


def output_of(stack, example, *arguments):
    with start(stack, example, *arguments) as program:
        output = program.communicate()[0]
    assert program.returncode == 0
    return output.splitlines()
