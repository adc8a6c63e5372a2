"""Unpacks a fetched image into a disk. A bad image is a `ValueError`.

umoci never reads the image itself, only a copy of it that `tar_check` has rewritten.
"""

import errno
import json
import os
import tarfile
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, Field, ValidationError

from sandmesh.dockerignore import clean
from sandmesh_common.dockerfile.platforms import PLATFORM, is_supported
from sandmesh_common.dockerfile.references import DIGEST
from sandmesh_common.dockerfile.scope import HealthCheck
from sandmesh_guest.assets import prepare_read_only_disk
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage.assets import Template, file_digest
from sandmesh_worker.templates import limits, tar_jobs, tars
from sandmesh_worker.templates.confined_tools import (
    INSIDE,
    ToolSpec,
    User,
    remove_tree,
    run_confined,
)

BLOBS = "blobs"
DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_LAYOUT = "layout"
_TREE = "tree"
# What it takes to give files an image's owners, modes and capabilities.
_CAPABILITIES = ("chown", "dac_override", "fowner", "fsetid", "setfcap")
_MEDIA = "application/vnd.oci.image"

Model = TypeVar("Model", bound=BaseModel)


class _Blob(BaseModel):
    digest: str = Field(pattern=f"^{DIGEST.pattern}$")


class _Manifest(BaseModel):
    config: _Blob
    layers: list[_Blob] | None = Field(None, max_length=limits.MAX_IMAGE_LAYERS)


# Docker keeps a duration as nanoseconds.
_Nanoseconds = Annotated[int, Field(ge=0, lt=2**63)]


class _HealthCheck(BaseModel):
    Test: list[str] | None = None
    Interval: _Nanoseconds = 0
    Timeout: _Nanoseconds = 0
    StartPeriod: _Nanoseconds = 0
    StartInterval: _Nanoseconds = 0
    Retries: int = Field(default=0, ge=0, lt=2**31)


class _Defaults(BaseModel):
    User: str | None = None
    WorkingDir: str | None = None
    Env: list[str] | None = None
    Entrypoint: list[str] | None = None
    Cmd: list[str] | None = None
    Shell: list[str] | None = None
    Labels: dict[str, str] | None = None
    ExposedPorts: dict[str, object] | None = None
    Volumes: dict[str, object] | None = None
    Healthcheck: _HealthCheck | None = None
    StopSignal: str | None = None
    OnBuild: list[str] | None = None


class _Configuration(BaseModel):
    os: str
    architecture: str
    config: _Defaults | None = None


def empty_defaults() -> Template:
    return Template(disk="", user="root", cwd="/", env={"PATH": DEFAULT_PATH}, built=True)


async def unpack(folder: Path, disk: Path, budget: tars.Budget) -> Template:
    """Makes `disk` from `blobs` in the folder, and returns the image's defaults."""
    defaults = await _check(folder, budget)
    spec = ToolSpec(
        folder,
        # Folders that a layer only implies get the owner that umoci runs as.
        user=User.ROOT,
        capabilities=_CAPABILITIES,
        memory_bytes=limits.GO_TOOL_MEMORY_BYTES,
        watch=lambda: budget.check(0),
    )
    image, tree = f"{INSIDE}/{_LAYOUT}:image", f"{INSIDE}/{_TREE}"
    await run_confined(spec, "umoci", "raw", "unpack", "--image", image, tree)
    await make_disk(folder, disk, budget)
    return defaults


async def make_disk(folder: Path, disk: Path, budget: tars.Budget) -> None:
    """Makes a read-only filesystem of the folder's unpacked tree."""
    tree = folder / _TREE
    if tree.is_symlink():
        raise ValueError("its root is not a folder")
    tree.mkdir(exist_ok=True)
    try:
        options = await in_thread(prepare_read_only_disk, disk, tree, label="sandmesh-root")
    except RecursionError:
        raise ValueError("its folders are nested too deeply") from None
    spec = ToolSpec(
        # To read files of any owner and mode. Unlike `dac_read_search`, it opens no file by its
        # handle, and so none outside the mounts.
        capabilities=("dac_override",),
        readable={"/tree": tree},
        writable={"/disk": disk},
        env={"LC_ALL": "C.UTF-8", "EXT2FS_NO_MTAB_OK": "1"},
        file_bytes=disk.stat().st_size,
        watch=lambda: budget.check(0),
    )
    try:
        await run_confined(spec, "mke2fs", *options, "-d", "/tree", "/disk")
    except ValueError as error:
        if (cause := os.strerror(errno.ENOSPC)) in str(error):
            raise OSError(errno.ENOSPC, cause) from error
        raise


async def _check(folder: Path, budget: tars.Budget) -> Template:
    blobs, layout = folder / BLOBS, folder / _LAYOUT
    manifest = await in_thread(_read, _Manifest, blobs / "manifest.json", "manifest")
    described = await in_thread(_blob, blobs, manifest.config)
    configuration = await in_thread(_read, _Configuration, described, "configuration")
    platform = f"{configuration.os}/{configuration.architecture}"
    if not is_supported(platform):
        raise ValueError(f"it is for {platform[:80]!r}, and sandboxes are {PLATFORM}")
    defaults = _defaults_of(configuration.config or _Defaults())

    (layout / "blobs/sha256").mkdir(parents=True)
    draft = layout / "draft"
    # As under Docker, the working directory exists even if no layer has it.
    with draft.open("wb") as file, tars.writing(file) as first:
        working = tarfile.TarInfo(clean(defaults.cwd) or ".")
        working.type, working.mode = tarfile.DIRTYPE, 0o755
        first.addfile(working)
    layers = [_add_blob(draft, "layer.v1.tar")]
    for number, layer in enumerate(manifest.layers or (), start=1):
        try:
            await tar_jobs.rewrite("layer", await in_thread(_blob, blobs, layer), draft, budget)
        except ValueError as error:
            raise ValueError(f"in layer {number}, {error}") from None
        layers.append(await in_thread(_add_blob, draft, "layer.v1.tar"))
    await remove_tree(blobs)

    root = {"type": "layers", "diff_ids": [layer["digest"] for layer in layers]}
    draft.write_text(json.dumps({"os": "linux", "architecture": "amd64", "rootfs": root}))
    config = _add_blob(draft, "config.v1+json")
    draft.write_text(json.dumps({"schemaVersion": 2, "config": config, "layers": layers}))
    named = {"annotations": {"org.opencontainers.image.ref.name": "image"}}
    index = {"schemaVersion": 2, "manifests": [_add_blob(draft, "manifest.v1+json") | named]}
    (layout / "index.json").write_text(json.dumps(index))
    (layout / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')
    return defaults


def _blob(blobs: Path, blob: _Blob) -> Path:
    path = blobs / blob.digest.removeprefix("sha256:")
    if path.is_symlink() or not path.is_file() or file_digest(path) != blob.digest:
        raise ValueError(f"the blob {blob.digest} is missing or corrupt")
    return path


def _add_blob(draft: Path, media: str) -> dict[str, object]:
    digest, size = file_digest(draft), draft.stat().st_size
    draft.rename(draft.parent / "blobs" / digest.replace(":", "/"))
    return {"mediaType": f"{_MEDIA}.{media}", "digest": digest, "size": size}


def _read(model: type[Model], path: Path, what: str) -> Model:
    if path.is_symlink() or not path.is_file():
        raise ValueError(f"its {what} is missing")
    if path.stat().st_size > limits.MAX_METADATA_BYTES:
        raise ValueError(f"its {what} is larger than {limits.MAX_METADATA_BYTES >> 20} MiB")
    try:
        return model.model_validate_json(path.read_bytes())
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))[:80]
        raise ValueError(f"its {what} is not valid at {place!r}: {first['msg']}") from None


def _defaults_of(given: _Defaults) -> Template:
    pairs = (entry.partition("=") for entry in given.Env or ())
    empty = empty_defaults()
    return empty.changed(
        user=given.User or empty.user,
        cwd=f"/{clean(given.WorkingDir or '')}",
        env=empty.env | {name: value for name, equals, value in pairs if name and equals},
        entrypoint=given.Entrypoint or (),
        cmd=given.Cmd or (),
        shell=given.Shell or (),
        labels=given.Labels or {},
        ports=sorted(given.ExposedPorts or ()),
        volumes=sorted(given.Volumes or ()),
        health_check=_health_check_of(given.Healthcheck or _HealthCheck()),
        stop_signal=given.StopSignal or "",
        on_build=given.OnBuild or (),
    )


def _health_check_of(given: _HealthCheck) -> HealthCheck | None:
    spans = (given.Interval, given.Timeout, given.StartPeriod, given.StartInterval)
    interval, timeout, period, start_interval = (span / 1e9 for span in spans)
    test = tuple(given.Test or ())
    check = HealthCheck(test, interval, timeout, period, start_interval, given.Retries)
    return check if test else None
