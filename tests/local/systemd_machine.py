"""A machine whose init is this host's real systemd, in namespaces that leave the host as it was.

Its root is an overlay on the host's, and it has none of the host's units but the targets and those
that reboot and power off. Its processes, mounts, cgroups, network and `/run` end with each boot.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path

from sandmesh_checks.harness.stack import HOMES, MACHINE_SETTINGS, UP_SECONDS
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.settings import load_settings
from tests.drivers.machines import guest_assets
from tests.support.programs import ROOT

SYSTEMD = Path("/lib/systemd")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_UNITS = ("*.target", "*.slice", "systemd-reboot.service", "systemd-poweroff.service")
_NAMESPACES = ("--pid", "--mount", "--net", "--ipc", "--uts", "--cgroup")
# Joins the cgroups named before `--`, and runs the rest.
_JOIN = 'while [ "$1" != -- ]; do echo $$ > "$1/cgroup.procs"; shift; done; shift; exec "$@"'
# Its arguments are the host's folders that the machine sees as they are.
_BOOT = r"""
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work overlay root
for folder; do mkdir -p "root$folder"; mount --bind -o ro "$folder" "root$folder"; done
mkdir -p root/var/cache/sandmesh root/test root/host
mount --bind -o ro "$CACHE" root/var/cache/sandmesh
mount --bind test root/test
mount --bind etc-systemd root/etc/systemd
# A filesystem of its own, which systemd unmounts on the way down.
mount --bind var-lib root/var/lib
mount -t tmpfs -o mode=755 tmpfs root/run
mount -t tmpfs -o mode=755 tmpfs root/dev
mkdir root/dev/net
for name in null zero full random urandom tty net/tun loop-control kvm; do
    [ ! -e /dev/$name ] || cp -a /dev/$name root/dev/$name
done
for number in $(seq 0 63); do mknod root/dev/loop$number b 7 $number; done
touch root/dev/console
mount --bind test/console root/dev/console

# Of the kernel's settings, only those of its own network can be changed.
mount -t proc proc root/proc
mount --bind root/proc/sys/net root/proc/sys/net
mount --rbind root/proc/sys root/proc/sys
mount -o remount,bind,ro root/proc/sys
mount --bind -o ro boot-id root/proc/sys/kernel/random/boot_id
mount -t sysfs -o ro sysfs root/sys
if grep -q ' /sys/fs/cgroup cgroup2 ' /proc/self/mounts; then
    mount -t cgroup2 -o "$(findmnt -no FS-OPTIONS /sys/fs/cgroup)" cgroup2 root/sys/fs/cgroup
else
    mount -t tmpfs -o mode=755 tmpfs root/sys/fs/cgroup
    findmnt -rn -t cgroup,cgroup2 -o TARGET,FSTYPE,FS-OPTIONS | grep ^/sys/ > hierarchies
    while read -r target kind options; do
        mkdir "root$target"
        mount -t "$kind" -o "$options" "$kind" "root$target"
    done < hierarchies
    # Or systemd would make hierarchies that the host does not have.
    mount -o remount,ro root/sys/fs/cgroup
fi

cd root
pivot_root . host
umount --lazy /host
exec env -i container=test SYSTEMD_UNIT_PATH="$UNIT_PATH" SYSTEMD_GENERATOR_PATH=/test/none \
    setpriv --bounding-set=-sys_module,-sys_time,-sys_rawio,-syslog,-audit_control \
    /lib/systemd/systemd --unit=multi-user.target --log-target=console --show-status=no
"""


class Machine:
    def __init__(self, folder: Path, *, cache: bool) -> None:
        self.folder = folder
        # Both the machine's `/test` and this.
        self.shared = folder / "test"
        self._cache = load_settings().cache if cache else folder / "empty"
        self._groups = [parent / folder.name for parent in _cgroup_parents()]
        self._unshare: subprocess.Popen[bytes] | None = None
        self.pid = 0
        for name in ("root", "upper", "work", "var-lib", "empty", "etc-systemd/system"):
            (folder / name).mkdir(parents=True)
        (units := self.shared / "units").mkdir(parents=True)
        for unit in (path for glob in _UNITS for path in SYSTEMD.glob(f"system/{glob}")):
            shutil.copy(unit, units, follow_symlinks=False)
        (units / "service.d").mkdir()
        (units / "service.d/log.conf").write_text("[Service]\nStandardOutput=append:/test/log\n")
        self.write("/usr/local/bin/sudo", '#!/bin/sh\nexec env "$@"\n', mode=0o755)
        (folder / "upper/usr/local/bin/sandmesh").symlink_to(Path(sys.prefix, "bin/sandmesh"))

    def write(self, path: str, text: str, mode: int = 0o644) -> None:
        """Adds a file to a machine that is off."""
        target = self.folder / "upper" / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(text)
        target.chmod(mode)

    def boot(self) -> None:
        """Returns when every unit of the boot has started or failed."""
        for group in self._groups:
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems") if _is_cpuset_v1(group) else ():
                (group / name).write_text((group.parent / name).read_text())
        (self.folder / "boot-id").write_text(f"{uuid.uuid4()}\n")
        seen = sorted({ROOT, Path(sys.prefix), Path(sys.base_prefix)} - {Path("/usr")})
        unit_path = "/etc/systemd/system:/run/systemd/transient:/test/units"
        with (self.shared / "console").open("ab") as console:
            self._unshare = subprocess.Popen(
                [
                    *("sh", "-ec", _JOIN, "sh", *self._groups, "--", "setpriv", "--pdeathsig=KILL"),
                    *("unshare", *_NAMESPACES, "--kill-child", "sh", "-ec", _BOOT, "sh", *seen),
                ],
                cwd=self.folder,
                env={"PATH": PATH, "CACHE": str(self._cache), "UNIT_PATH": unit_path},
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
            )
        wait_until(self._has_init, "systemd to listen")
        self.run("systemctl is-system-running --wait", check=False)

    def run(
        self, script: str, *, check: bool = True, **env: str
    ) -> subprocess.CompletedProcess[str]:
        """Runs a script as root, in root's folder."""
        groups = [next(group.glob("init.scope"), group) for group in self._groups]
        ours = {n: v for n, v in os.environ.items() if n.startswith(MACHINE_SETTINGS)}
        ours.pop("SANDMESH_CACHE", None)
        done = subprocess.run(
            [
                *("sh", "-ec", _JOIN, "sh", *groups, "--"),
                *("nsenter", f"--target={self.pid}", *_NAMESPACES),
                *("bash", "-euo", "pipefail", "-c", f"cd; {script}"),
            ],
            env={"PATH": PATH, "HOME": "/root", **ours, **env},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=UP_SECONDS,
        )
        assert not (check and done.returncode), f"{script}\n{done.stdout}{done.stderr}"
        return done

    def reboot(self) -> None:
        assert self._unshare
        # The command ends with the machine.
        self.run("systemctl --no-block start reboot.target", check=False)
        self._unshare.wait(UP_SECONDS)
        self.pull_the_plug()
        self.boot()

    def pull_the_plug(self) -> None:
        if self._unshare:
            self._unshare.kill()
            self._unshare.wait()
        wait_until(self._remove_cgroups, "the machine's processes to end")

    def logs(self) -> str:
        paths = [self.shared / "console", self.shared / "log"]
        paths += sorted(self.folder.glob("var-lib/*/logs/*.log"))
        tails = {p.name: p.read_text(errors="replace")[-2500:] for p in paths if p.exists()}
        return "".join(f"\n== {name}\n{tail}" for name, tail in tails.items())

    def _has_init(self) -> bool:
        assert self._unshare
        assert self._unshare.poll() is None, self.logs()
        for pid in self._groups[0].rglob("cgroup.procs"):
            for each in map(int, pid.read_text().split()):
                with contextlib.suppress(OSError):
                    if Path(f"/proc/{each}/comm").read_text() == "systemd\n":
                        self.pid = each
                        return Path(f"/proc/{each}/root/run/systemd/private").exists()
        return False

    def _remove_cgroups(self) -> bool:
        for group in self._groups:
            for folder, _, _ in os.walk(group, topdown=False):
                with contextlib.suppress(OSError):
                    os.rmdir(folder)
        return not any(group.exists() for group in self._groups)


@contextlib.contextmanager
def new_machine(*, cache: bool = True) -> Iterator[Machine]:
    """Yields a machine that is off. It can read the host's cache of assets, or an empty one."""
    assert (SYSTEMD / "systemd").exists(), "install the package systemd"
    guest_assets()
    with tempfile.TemporaryDirectory(prefix="sandmesh-test-", dir=HOMES) as folder:
        machine = Machine(Path(folder), cache=cache)
        try:
            yield machine
        except Exception as error:
            error.add_note(machine.logs())
            raise
        finally:
            machine.pull_the_plug()


def _cgroup_parents() -> list[Path]:
    """Our own cgroup in each v1 hierarchy, and v2's root, which alone may also have processes."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    ours = {names.split(",")[0]: group.lstrip("/") for _, names, group in lines}
    parents = []
    for line in Path("/proc/self/mounts").read_text().splitlines():
        _, target, kind, options, *_ = line.split()
        if kind in ("cgroup", "cgroup2") and target.startswith("/sys/"):
            parents.append(Path(target, *(ours[o] for o in options.split(",") if o in ours)))
    return parents


def _is_cpuset_v1(group: Path) -> bool:
    """Such a cgroup takes no process until it is given processors and memory."""
    return (group / "cpuset.mems").exists() and (group / "tasks").exists()
