"""What `true` costs through the packed TypeScript SDK, against the Python SDK on the same sandbox.

Run `sudo .venv/bin/python -m bench.typescript` in a checkout. It starts a stack of its own. The two
clients take turns, and each times its own calls.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from sandmesh import Client, Sandbox
from sandmesh_bench.figures import Row, Series, Target
from sandmesh_bench.machine import hardware
from sandmesh_checks.harness.failure import expect
from sandmesh_checks.harness.isolation import isolate_network
from sandmesh_checks.harness.stack import start_stack
from tests.typescript import packed

MOST_TIMES_PYTHONS = 1.2
# Rounds that are not counted: they open the connections and the sessions.
WARM_UP = 20


def _in_python(box: Sandbox) -> float:
    began = time.perf_counter()
    result = box.run(["true"])
    took = (time.perf_counter() - began) * 1000
    expect(result.exit_code == 0, f"true ended with {result.exit_code}")
    return took


def _in_node(timer: subprocess.Popen[str]) -> float:
    assert timer.stdin
    assert timer.stdout
    print(file=timer.stdin, flush=True)
    return float(timer.stdout.readline())


def measure(box: Sandbox, project: Path, env: dict[str, str], rounds: int) -> Row:
    node = packed.oldest_node()
    script = shutil.copy(Path(__file__).with_name("timer.mjs"), project)
    ours = Series(f"`true` from TypeScript, in Node {packed.OLDEST_NODE}")
    floor = Series("`true` from Python")
    pipe = subprocess.PIPE
    with subprocess.Popen(
        [node, script, box.id], stdin=pipe, stdout=pipe, env=env, text=True
    ) as timer:
        for index in range(WARM_UP + rounds):
            # Each goes first in half of the rounds.
            if index % 2:
                in_node, in_python = _in_node(timer), _in_python(box)
            else:
                in_python, in_node = _in_python(box), _in_node(timer)
            if index >= WARM_UP:
                ours.add(in_node)
                floor.add(in_python)
    target = Target("its median over Python's", ours.median / floor.median, MOST_TIMES_PYTHONS)
    return Row("typescript-true", ours, [floor], targets=[target])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500, help="samples of each client")
    rounds = parser.parse_args().rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    isolate_network()
    print(hardware())
    with tempfile.TemporaryDirectory() as project:
        packed.install(Path(project))
        with (
            start_stack() as stack,
            Client(url=stack.url, api_key=stack.api_key) as client,
            client.create() as box,
        ):
            print(f"The sandbox's isolation is {box.info.isolation}")
            row = measure(box, Path(project), stack.env, rounds)
    print(row)
    return 0 if all(target.met for target in row.targets) else 1


if __name__ == "__main__":
    sys.exit(main())
