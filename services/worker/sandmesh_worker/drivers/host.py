"""Facts about the host's processor and programs."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_common.host import facts
from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.console import one_line

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def kvm_obstacle() -> str | None:
    """Says why KVM cannot be used here, as far as that is known without booting a guest."""
    return facts.kvm_absence() or facts.kvm_failure() or None


def fingerprint() -> str:
    """Hashes the host's kernel version and its processor's stepping, microcode and flags."""
    lines = facts.processor()
    parts = [*os.uname()[2:4], *(lines.get(name) for name in ("stepping", "microcode", "flags"))]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def tsc_khz() -> int:
    """The time stamp counter's frequency, as the host's kernel calibrated it.

    On x86 the kernel derives BogoMIPS from it, as twice the megahertz. `cpu MHz` is another
    thing: the core's speed of the moment.
    """
    return round(float(facts.processor()["bogomips"]) * 500)


def tsc_arguments(khz: int) -> str:
    """Kernel arguments for an emulated machine, which has no timer to calibrate against."""
    return f"tsc_early_khz={khz} tsc=reliable"


def find_program(name: str) -> Path | None:
    found = shutil.which(name, path=f"{os.environ.get('PATH') or _SYSTEM_PATH}:{_SYSTEM_PATH}")
    return Path(found).absolute() if found else None


def require_program(name: str, package: str) -> Path:
    if found := find_program(name):
        return found
    raise StartupError(f"{name} is not installed; install the package {package}")


def check_program(path: Path, setting: str) -> Path:
    if not (path.is_file() and os.access(path, os.X_OK)):
        raise StartupError(f"{setting} is {path}, which is not a program; correct or unset it")
    return path


def copy_program(program: Path, copy: Path) -> Path:
    """Copies a program, so that an upgrade on the host cannot change it under a running worker."""
    content = program.read_bytes()
    if not copy.exists() or copy.read_bytes() != content:
        copy.parent.mkdir(exist_ok=True)
        write_atomically(copy, content, mode=0o555)
    return copy


def output_of(*argv: str | Path) -> str:
    """Runs a program and returns its stdout. Any failure is a `StartupError`."""
    try:
        done = subprocess.run(
            argv,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=limits.CALL_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartupError(f"cannot run {argv[0]} ({error}); reinstall it") from error
    if done.returncode:
        cause = one_line(done.stderr) or f"status {done.returncode}"
        raise StartupError(f"{argv[0]} failed ({cause}); reinstall it")
    return done.stdout
