"""Fills a cache ahead of time: `python -m sandmesh_guest.assets CACHE`."""

import argparse
import sys
from pathlib import Path

from sandmesh_guest.assets import BUILT_IN, AssetError, ensure_assets, ensure_template


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m sandmesh_guest.assets", description="Builds the guest assets that it lacks."
    )
    parser.add_argument("cache", type=Path, help="the folder that SANDMESH_CACHE names")
    parser.add_argument("--kernel", type=Path, help="a kernel to use in place of Debian's")
    parser.add_argument("--template", choices=BUILT_IN, help="build only this built-in template")
    arguments = parser.parse_args()
    try:
        if arguments.template:
            ensure_template(arguments.cache, BUILT_IN[arguments.template], _report)
        else:
            ensure_assets(arguments.cache, kernel=arguments.kernel, progress=_report)
    except AssetError as error:
        sys.exit(f"error: {error}")


def _report(line: str) -> None:
    sys.stderr.write(f"{line}\n")


if __name__ == "__main__":
    main()
