"""Runs Inspect's conformance checks on the provider that its entry point registers.

The arguments are the number of samples that share the checks, and a configuration or nothing.
As each check ends, `checks.jsonl` and the output get its name, its seconds and its error.
"""

import json
import sys
import time

import anyio
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv

# A check that hangs fails by name, and the others still run.
CHECK_SECONDS = 600


async def run_checks(provider, config, names):
    environment, *_ = (await provider.sample_init("self_check", config, {})).values()
    for name in names:
        began, error = time.monotonic(), None
        try:
            with anyio.fail_after(CHECK_SECONDS):
                await getattr(self_check, name)(environment)
        except Exception as raised:
            error = repr(raised)[:1000]
        line = json.dumps(
            {"name": name, "seconds": round(time.monotonic() - began), "error": error}
        )
        print(line, flush=True)
        with open("checks.jsonl", "a") as file:
            print(line, file=file)


async def main(samples, config=None):
    # The longest are last by name. If they go first, the samples end at about the same time.
    provider, names = registry_find_sandboxenv("sandmesh"), reversed(self_check.__all__)
    await provider.task_init("self_check", config)
    try:
        async with anyio.create_task_group() as group:
            for _ in range(int(samples)):
                group.start_soon(run_checks, provider, config, names)
    finally:
        await provider.task_cleanup("self_check", config, True)


anyio.run(main, *sys.argv[1:])
