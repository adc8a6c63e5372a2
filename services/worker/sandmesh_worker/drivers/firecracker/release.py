"""Finds Firecracker and its jailer, or downloads the pinned release."""

import hashlib
import http.client
import io
import re
import shutil
import tarfile
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.settings.drivers import DriverSettings
from sandmesh_guest.assets.cache import mark_used
from sandmesh_worker.drivers import host, limits
from sandmesh_worker.drivers.console import one_line
from sandmesh_worker.drivers.library import VmmFiles

PROGRAM = "firecracker"
VERSION = r"\d{1,4}\.\d{1,4}\.\d{1,4}(?:-[\w.-]{1,40})?"
# For a binary that a setting names. Any other must be the pinned release, or newer.
OLDEST_VERSION = (1, 12, 0)
_NAMES = (PROGRAM, "jailer")
_CHECKSUMS = "SHA256SUMS"
FAULTS: dict[tuple[int, ...], str] = dict.fromkeys(
    [(1, 16, 0), (1, 16, 1)], "hangs vsock connections after a pause"
)


@dataclass(frozen=True)
class Release:
    """A Firecracker release to download, and its checksum."""

    version: str
    # Of the x86-64 archive.
    sha256: str


PINNED = Release("1.17.0", "06094a1108ae9e82aa4c23a775aa92758f53f1175d422270d9d6162cb9ade558")


@dataclass(frozen=True)
class Programs:
    """A Firecracker binary, and the jailer of the same version."""

    firecracker: Path
    jailer: Path
    version: str


def number(version: str) -> tuple[int, ...]:
    """Parses a version into a tuple that can be compared, without its suffix."""
    return tuple(map(int, version.partition("-")[0].split(".")))


def vmm_files(firecracker: Path, version: str) -> VmmFiles:
    # Under this name, because the jailer names the jail's root after the program.
    return VmmFiles("firecracker", version, {PROGRAM: firecracker})


def find_programs(
    settings: DriverSettings, release: Release = PINNED, *, own_copies: Path | None = None
) -> Programs:
    """Finds Firecracker and its jailer, and downloads them if need be.

    They come from the settings, else from PATH if that pair is as new as `release`, else from
    `release` itself. A copy of that is kept in `own_copies`, so the cache may be emptied.
    """
    jailer = settings.jailer and host.check_program(settings.jailer, "SANDMESH_JAILER")
    if settings.firecracker:
        return _inspect(host.check_program(settings.firecracker, "SANDMESH_FIRECRACKER"), jailer)
    if installed := host.find_program(PROGRAM):
        with suppress(StartupError):
            found = _inspect(installed, jailer)
            # A development build of a version comes before its release.
            if found.version == release.version or number(found.version) > number(release.version):
                return found
    folder = settings.cache / "firecracker" / release.version
    mark_used(folder)
    own = own_copies / release.version if own_copies else folder
    if not _is_intact(own):
        if not _is_intact(folder):
            _download(settings.firecracker_releases, release, folder)
        if own_copies:
            shutil.rmtree(own_copies, ignore_errors=True)
            _keep({name: (folder / name).read_bytes() for name in _NAMES}, own)
    return _inspect(own / PROGRAM, jailer)


def version_of(program: Path, title: str) -> str:
    if found := re.search(rf"{title} v({VERSION})", host.output_of(program, "--version")):
        return found[1]
    raise StartupError(f"{program} is not {title}; correct SANDMESH_{title.upper()}")


def _inspect(firecracker: Path, jailer: Path | None) -> Programs:
    version = version_of(firecracker, "Firecracker")
    if fault := "is too old" if number(version) < OLDEST_VERSION else FAULTS.get(number(version)):
        raise StartupError(
            f"Firecracker {version} at {firecracker} {fault}; "
            f"install {PINNED.version}, or unset SANDMESH_FIRECRACKER to have it downloaded"
        )
    # In a release's archive, both names end in the version.
    beside = firecracker.with_name(firecracker.name.replace("firecracker", "jailer"))
    if jailer is None:
        jailer = (
            beside if beside != firecracker and beside.exists() else host.find_program("jailer")
        )
    if jailer is None or version_of(jailer, "Jailer") != version:
        raise StartupError(f"Firecracker {version} needs its own jailer; set SANDMESH_JAILER to it")
    return Programs(firecracker, jailer, version)


def _is_intact(folder: Path) -> bool:
    """Whether a download is there and undamaged. 0.1.0 noted no checksums."""
    try:
        checksums, checksum_file = _checksums(folder), folder / _CHECKSUMS
        return not checksum_file.exists() or checksum_file.read_bytes() == checksums
    except FileNotFoundError:
        return False


def _checksums(folder: Path) -> bytes:
    sums = ((hashlib.sha256((folder / name).read_bytes()).hexdigest(), name) for name in _NAMES)
    return "".join(f"{checksum}  {name}\n" for checksum, name in sums).encode()


def _download(releases: str, release: Release, folder: Path) -> None:
    suffix = f"v{release.version}-x86_64"
    url = f"{releases.rstrip('/')}/v{release.version}/firecracker-{suffix}.tgz"
    fix = "install Firecracker and its jailer yourself, and set SANDMESH_FIRECRACKER"
    try:
        with urllib.request.urlopen(url, timeout=limits.DOWNLOAD_STALL_SECONDS) as response:
            archive = response.read(limits.MAX_RELEASE_BYTES)
    except (OSError, ValueError, http.client.HTTPException) as error:
        if isinstance(error, urllib.error.HTTPError):
            error.close()
        raise StartupError(f"cannot download {url} ({one_line(str(error))}); {fix}") from error
    if hashlib.sha256(archive).hexdigest() != release.sha256:
        raise StartupError(f"{url} does not have the pinned SHA-256; try again, or {fix}")
    programs = {}
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for name in _NAMES:
            member = members.extractfile(f"release-{suffix}/{name}-{suffix}")
            assert member is not None
            programs[name] = member.read()
    try:
        _keep(programs, folder)
    except OSError as error:
        raise StartupError(f"cannot write to {folder} ({error}); set SANDMESH_CACHE") from error


def _keep(programs: dict[str, bytes], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in programs.items():
        write_atomically(folder / name, content, mode=0o555)
    write_atomically(folder / _CHECKSUMS, _checksums(folder), mode=0o444)
