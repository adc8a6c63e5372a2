"""Builds the images `sandmesh` and `sandmesh-node` from the Containerfile, with buildah."""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings, load_settings
from sandmesh_guest.assets import AssetError, ensure_assets, ensure_templates
from sandmesh_worker.drivers.firecracker.release import find_programs

CHECKOUT = Path(__file__).parents[1]
IMAGES = {"control": "sandmesh", "node": "sandmesh-node"}
# What buildah puts before a name that has no registry.
LOCAL_PREFIX = "localhost"
_CACHE_IN_IMAGE = "var/cache/sandmesh"


def gather_templates(settings: Settings, root: Path) -> str:
    """Lays out the built-in templates as the node image holds them. Returns a digest of them."""
    templates = ensure_templates(settings.cache, print)
    parts = {template.path.parent for template in templates}
    _link_parts(settings.cache, parts, root)
    names = [f"{template.path.parent.name} {template.digest}" for template in templates]
    return hashlib.sha256("\n".join(names).encode()).hexdigest()


def gather_node_files(settings: Settings, root: Path, *, firecracker: bool) -> None:
    """Lays out the rest of what the node image holds beyond packages."""
    assets = ensure_assets(settings.cache, progress=print)
    # The templates' layer has that one.
    _link_parts(settings.cache, assets.parts - {assets.base.path.parent}, root)
    if firecracker:
        programs, folder = find_programs(settings), root / "usr/local/bin"
        folder.mkdir(parents=True)
        shutil.copy(programs.firecracker, folder / "firecracker")
        shutil.copy(programs.jailer, folder / "jailer")


def _link_parts(cache: Path, parts: Iterable[Path], root: Path) -> None:
    """`root` must be on the cache's filesystem."""
    for part in parts:
        copy = root / _CACHE_IN_IMAGE / part.relative_to(cache)
        copy.mkdir(parents=True)
        # A part's folders are only what other parts were built from.
        for file in filter(Path.is_file, part.iterdir()):
            os.link(file, copy / file.name)


def build(tag: str, options: list[str], *, firecracker: bool) -> None:
    if not shutil.which("buildah"):
        raise StartupError("buildah is missing; install it with: apt-get install buildah")
    settings = load_settings()
    os.umask(0o022)
    # Here and not in a stage, as the guest's assets are, so that no image needs Node.js.
    if subprocess.run([CHECKOUT / "scripts/build-console"]).returncode:
        raise StartupError("the images carry the console, which could not be built")
    with tempfile.TemporaryDirectory(prefix=".node-files-", dir=settings.cache) as folder:
        templates, files = Path(folder, "templates"), Path(folder, "files")
        digest = gather_templates(settings, templates)
        gather_node_files(settings, files, firecracker=firecracker)
        for target, name in IMAGES.items():
            command = ["buildah", "build", "--layers", "--force-rm", f"--tag={name}:{tag}"]
            command += [f"--target={target}", f"--build-context=node-files={files}"]
            if target == "node":
                command += [f"--build-context=templates={templates}"]
                command += [f"--build-arg=TEMPLATES_DIGEST={digest}"]
            if subprocess.run([*command, *options, CHECKOUT]).returncode:
                raise StartupError(f"buildah could not build {name}")


def push(tag: str, prefix: str, options: list[str]) -> None:
    for name in IMAGES.values():
        source, destination = f"{LOCAL_PREFIX}/{name}:{tag}", f"{prefix}/{name}:{tag}"
        command = ["buildah", "push", *options, source, f"docker://{destination}"]
        if subprocess.run(command).returncode:
            raise StartupError(
                f"buildah could not push {destination}; if the registry refused it, "
                f"run: buildah login {prefix.partition('/')[0]}"
            )


def package_version() -> str:
    return str(tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["version"])


def registry_prefix(text: str) -> str:
    """Requires a registry's host, since buildah would push any other name to Docker Hub."""
    host = text.partition("/")[0]
    if "://" in text or not ("." in host or ":" in host):
        raise argparse.ArgumentTypeError(
            f"{text!r} must start with a registry's host, as registry.example.com/team does"
        )
    return text.rstrip("/")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/build-images",
        description=__doc__,
        epilog="Other options, such as --build-arg=BASE=IMAGE, go to `buildah build`.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--tag", default=package_version(), help="the tag of both images (default: %(default)s)"
    )
    parser.add_argument(
        "--push",
        type=registry_prefix,
        metavar="REGISTRY/PREFIX",
        help="push both there, with your `buildah login`, `podman login` or `docker login`",
    )
    parser.add_argument(
        "--push-option",
        action="append",
        default=[],
        metavar="OPTION",
        help="an option for `buildah push`, as in --push-option=--compression-format=zstd",
    )
    parser.add_argument(
        "--without-firecracker", action="store_true", help="for nodes that only emulate"
    )
    given, options = parser.parse_known_args()
    try:
        build(given.tag, options, firecracker=not given.without_firecracker)
        if given.push:
            push(given.tag, given.push, given.push_option)
    except (StartupError, AssetError) as error:
        sys.exit(f"error: {error}")
    for name in IMAGES.values():
        print(f"{given.push or LOCAL_PREFIX}/{name}:{given.tag}")


if __name__ == "__main__":
    main()
