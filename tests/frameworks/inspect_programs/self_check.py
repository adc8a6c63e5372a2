"""Runs Inspect's conformance checks on the provider that its entry point registers.

The argument is a configuration, or nothing. `errors.json` gets each check's error, or null.
"""

import json
import sys
from pathlib import Path

import anyio
from inspect_ai.util._sandbox import self_check
from inspect_ai.util._sandbox.registry import registry_find_sandboxenv


async def main(config=None):
    provider, errors = registry_find_sandboxenv("sandmesh"), {}
    await provider.task_init("self_check", config)
    try:
        environments = await provider.sample_init("self_check", config, {})
        for name in self_check.__all__:
            try:
                errors[name] = await getattr(self_check, name)(next(iter(environments.values())))
            except Exception as error:
                errors[name] = repr(error)[:1000]
            Path("errors.json").write_text(json.dumps(errors))
    finally:
        await provider.task_cleanup("self_check", config, True)


anyio.run(main, *sys.argv[1:])
