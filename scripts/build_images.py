"""Builds the images `sandmesh` and `sandmesh-node` from the Containerfile, with buildah."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings, load_settings
from sandmesh_guest.assets import Asset, AssetError, ensure_assets, ensure_templates
from sandmesh_worker.drivers.firecracker.release import find_programs

CHECKOUT = Path(__file__).parents[1]
IMAGES = {"control": "sandmesh", "node": "sandmesh-node"}
_CACHE_IN_IMAGE = "var/cache/sandmesh"


def gather_node_files(
    settings: Settings, root: Path, templates: Iterable[Asset], *, firecracker: bool
) -> None:
    """Lays out what the node image holds beyond packages. `root` is on the cache's filesystem."""
    assets = ensure_assets(settings.cache, progress=print)
    for part in assets.parts | {template.path.parent for template in templates}:
        copy = root / _CACHE_IN_IMAGE / part.relative_to(settings.cache)
        copy.mkdir(parents=True)
        # A part's folders are only what other parts were built from.
        for file in filter(Path.is_file, part.iterdir()):
            os.link(file, copy / file.name)
    if firecracker:
        programs, folder = find_programs(settings), root / "usr/local/bin"
        folder.mkdir(parents=True)
        shutil.copy(programs.firecracker, folder / "firecracker")
        shutil.copy(programs.jailer, folder / "jailer")


def build(tag: str, options: list[str], *, firecracker: bool) -> None:
    if not shutil.which("buildah"):
        raise StartupError("buildah is missing; install it with: apt-get install buildah")
    settings = load_settings()
    os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix=".node-files-", dir=settings.cache) as files:
        os.chmod(files, 0o755)
        templates = ensure_templates(settings.cache, print)
        gather_node_files(settings, Path(files), templates, firecracker=firecracker)
        for target, name in IMAGES.items():
            command = ["buildah", "build", "--layers", "--force-rm", f"--tag={name}:{tag}"]
            command += [f"--target={target}", f"--build-context=node-files={files}"]
            if subprocess.run([*command, *options, CHECKOUT]).returncode:
                raise StartupError(f"buildah could not build {name}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/build-images",
        description=__doc__,
        epilog="Other options, such as --build-arg=BASE=IMAGE, go to `buildah build`.",
        allow_abbrev=False,
    )
    parser.add_argument("--tag", default="latest", help="the tag of both images")
    parser.add_argument(
        "--without-firecracker", action="store_true", help="for nodes that only emulate"
    )
    given, options = parser.parse_known_args()
    try:
        build(given.tag, options, firecracker=not given.without_firecracker)
    except (StartupError, AssetError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
