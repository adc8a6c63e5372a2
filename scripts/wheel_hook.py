"""Builds the console into the wheel, on a machine that can."""

import subprocess
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class ConsoleHook(BuildHookInterface[Any]):
    """Runs `scripts/build-console`. A failure costs only the console, whose page then says so."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # An editable install serves the checkout's own files, which `scripts/setup` builds.
        if version == "editable":
            return
        try:
            subprocess.run(["scripts/build-console"], cwd=self.root, check=True)
        except (OSError, subprocess.CalledProcessError):
            self.app.display_warning("The console was not built anew; see docs/console.md.")
