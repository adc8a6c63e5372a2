"""Builds and caches what a guest boots from: kernel, initramfs, agent disk and `base`."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from sandmesh_guest.assets import agent_disk, initramfs
from sandmesh_guest.assets import kernel as kernels
from sandmesh_guest.assets.base import BASE
from sandmesh_guest.assets.cache import Asset, Part, PartSpec, ensure_part, find_part, part_name
from sandmesh_guest.assets.disks import (
    make_read_only_disk,
    make_writable_disk,
    prepare_read_only_disk,
)
from sandmesh_guest.assets.docker import DOCKER
from sandmesh_guest.assets.interpreter import E2B_INTERPRETER, INTERPRETER
from sandmesh_guest.assets.pruning import prune_cache
from sandmesh_guest.assets.recipe import Recipe
from sandmesh_guest.assets.scripts import SCRIPTS
from sandmesh_guest.assets.tools import AssetError

__all__ = [
    "BUILT_IN",
    "Asset",
    "AssetError",
    "Assets",
    "BootAssets",
    "Recipe",
    "ensure_assets",
    "ensure_template",
    "ensure_templates",
    "find_assets",
    "find_template",
    "make_read_only_disk",
    "make_writable_disk",
    "prepare_read_only_disk",
    "prune_cache",
    "recipe_digest",
]

# `base` is one of the boot assets. The others are built when they are first wanted.
BUILT_IN = {recipe.name: recipe for recipe in (BASE, DOCKER, INTERPRETER, E2B_INTERPRETER)}


@dataclass(frozen=True)
class BootAssets:
    """The files that a guest boots from, and the defaults of the `base` template."""

    kernel: Asset
    initramfs: Asset
    agent_disk: Asset
    base: Asset
    # The runtime defaults of `base`.
    user: str
    cwd: str
    env: Mapping[str, str]


@dataclass(frozen=True)
class Assets(BootAssets):
    """The boot assets in the cache, and what they were built from."""

    # Debian's kernel package, unpacked. Its modules are in `usr/lib/modules/<release>`.
    kernel_root: Path
    # A static busybox, for building other small roots.
    busybox: Asset
    # The folder of every part that a cache must have for these to be found.
    parts: frozenset[Path] = field(repr=False)


def ensure_assets(
    cache: Path, *, kernel: Path | None = None, progress: Callable[[str], None]
) -> Assets:
    """Builds whatever `cache` lacks, and prunes it. Safe to run in many processes at once.

    `kernel` replaces Debian's. `progress` gets a line for each step, from more than one thread.
    """
    assets = _resolve(partial(ensure_part, cache.absolute() / "guest", progress=progress), kernel)
    prune_cache(cache)
    return assets


def find_assets(cache: Path, *, kernel: Path | None = None) -> Assets | None:
    """Returns the assets if `cache` has them all. It builds nothing."""

    def find(spec: PartSpec) -> Part:
        if part := find_part(cache.absolute() / "guest", spec):
            return part
        raise FileNotFoundError(spec.name)

    try:
        return _resolve(find, kernel)
    except FileNotFoundError:
        return None


def ensure_template(cache: Path, recipe: Recipe, progress: Callable[[str], None]) -> Asset:
    """Returns a built-in template's disk, and builds it if `cache` lacks it."""
    return ensure_part(cache.absolute() / "guest", recipe.part, progress).asset(recipe.disk_name)


def ensure_templates(cache: Path, progress: Callable[[str], None]) -> list[Asset]:
    """Returns the disk of every built-in template, and builds those that `cache` lacks."""
    return [ensure_template(cache, recipe, progress) for recipe in BUILT_IN.values()]


def find_template(cache: Path, recipe: Recipe) -> Asset | None:
    part = find_part(cache.absolute() / "guest", recipe.part)
    return part.asset(recipe.disk_name) if part else None


def recipe_digest(*, kernel: Path | None = None) -> str:
    """Hashes all that this release and `kernel` put into the assets. It needs no cache."""
    unbuilt = _resolve(lambda spec: Part(Path(part_name(spec)), defaultdict(str)), kernel)
    return hashlib.sha256(repr(unbuilt).encode()).hexdigest()


def _resolve(get: Callable[[PartSpec], Part], kernel: Path | None) -> Assets:
    folders = []

    def ensure(spec: PartSpec) -> Part:
        part = get(spec)
        folders.append(part.folder)
        return part

    custom = ensure(_custom_kernel(kernel)) if kernel else None
    with ThreadPoolExecutor(1) as pool:
        # `base` takes longer than all the rest, and keeps only one core busy.
        template = pool.submit(ensure, BASE.part)
        debian = ensure(PartSpec("kernel", "the kernel", kernels.options(), kernels.build, 600))
        runtime = ensure(_RUNTIME)
        first_root = ensure(_initramfs(debian, runtime))
        agent = ensure(_agent(runtime, ensure(_modules(debian, runtime))))
    return Assets(
        kernel=(custom or debian).asset("vmlinux"),
        initramfs=first_root.asset("initramfs.cpio"),
        agent_disk=agent.asset("agent.ext4"),
        base=template.result().asset(BASE.disk_name),
        user=BASE.user,
        cwd=BASE.cwd,
        env=dict(BASE.env),
        kernel_root=debian.folder / "root",
        busybox=runtime.asset("busybox"),
        parts=frozenset(folders),
    )


_RUNTIME = PartSpec(
    "runtime",
    "the agent's interpreter",
    (agent_disk.RUNTIME_OPTIONS, agent_disk.PROGRAMS),
    agent_disk.build_runtime,
    400,
)


def _custom_kernel(path: Path) -> PartSpec:
    try:
        status = path.stat()
    except OSError as error:
        raise AssetError(
            f"cannot read the kernel {path}: {error.strerror}; correct SANDMESH_GUEST_KERNEL"
        ) from error
    inputs = (str(path.resolve()), status.st_size, status.st_mtime_ns)
    return PartSpec(
        "custom-kernel", "the chosen kernel", inputs, partial(kernels.convert, path), 100
    )


def _initramfs(kernel: Part, runtime: Part) -> PartSpec:
    busybox = runtime.asset("busybox")
    inputs = (
        initramfs.INIT,
        initramfs.MODULES,
        initramfs.ALIGNMENT,
        kernel.asset("vmlinux").digest,
        busybox.digest,
    )
    build = partial(initramfs.build, kernel_root=kernel.folder / "root", busybox=busybox.path)
    return PartSpec("initramfs", "the initramfs", inputs, build, 20)


def _modules(kernel: Part, runtime: Part) -> PartSpec:
    inputs = (kernel.asset("vmlinux").digest, runtime.folder.name)
    root = kernel.folder / "root"
    build = partial(kernels.index_modules, kernel_root=root, runtime=runtime.folder)
    return PartSpec("modules", "the kernel's modules", inputs, build, 200)


def _agent(runtime: Part, modules: Part) -> PartSpec:
    files = agent_disk.sources()
    inputs = (runtime.folder.name, modules.folder.name, SCRIPTS, agent_disk.fingerprint(files))
    build = partial(agent_disk.build, runtime=runtime.folder, modules=modules.folder, files=files)
    return PartSpec("agent", "the agent's disk", inputs, build, 200)
