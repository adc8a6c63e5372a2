"""Runs Inspect's conformance checks on the provider that its entry point registers.

The arguments are a configuration, or nothing. The last line is JSON: each check's error, or null.
"""

import json
import sys
import time

import anyio
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv


async def main(config=None):
    provider, errors = registry_find_sandboxenv("sandmesh"), {}
    await provider.task_init("self_check", config)
    try:
        environments = await provider.sample_init("self_check", config, {})
        for name in self_check.__all__:
            began = time.monotonic()
            try:
                errors[name] = await getattr(self_check, name)(next(iter(environments.values())))
            except Exception as error:
                errors[name] = repr(error)[:1000]
            print(
                f"{name}: {errors[name] or 'passed'} in {time.monotonic() - began:.1f} s",
                flush=True,
            )
    finally:
        await provider.task_cleanup("self_check", config, True)
    print(json.dumps(errors))


anyio.run(main, *sys.argv[1:])
