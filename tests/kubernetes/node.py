"""A stand-in for one node's kubelet. The pods are the manifests', and the runtime is runc.

The node is a mount namespace of its own, in the tests' network namespace. Pods that do not use its
network are on a bridge, and Services' names are in /etc/hosts. No NetworkPolicy is enforced.
"""

import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandmesh_checks.harness.waiting import wait_until
from tests.kubernetes import oci, prepare
from tests.kubernetes.manifests import Manifests, environment_of, secret_files
from tests.support.programs import program

HOST_IP = "192.168.77.1"
_BRIDGE = "pods0"
_PODS = ("gateway", "tokens", "controller", "migrate", "bootstrap", "s3")
POD_IPS = {name: f"192.168.77.{number}" for number, name in enumerate(_PODS, 2)}
# Others stand for the node's disk, and are mapped to temporary folders.
_KERNEL_PATHS = ("/sys/", "/proc/")
# SeaweedFS's own image cannot be pulled, so its program is mounted into ours.
_FOREIGN_IMAGES = {"chrislusf/seaweedfs": "weed"}
START_SECONDS = 240


@dataclass
class Container:
    id: str
    spec: dict
    address: str
    log_path: Path
    runc: subprocess.Popen

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def wait(self) -> int:
        return self.runc.wait(START_SECONDS)

    def passes(self, probe: str) -> bool:
        assert self.runc.poll() is None, self.log()
        request = self.spec[probe]["httpGet"]
        [port] = [p["containerPort"] for p in self.spec["ports"] if p["name"] == request["port"]]
        try:
            with urllib.request.urlopen(
                f"http://{self.address}:{port}{request['path']}", timeout=5
            ):
                return True
        except urllib.error.HTTPError as error:
            error.close()
        except OSError:
            pass
        return False

    def wait_ready(self) -> None:
        what = f"{self.id} to be ready"
        wait_until(lambda: self.passes("readinessProbe"), what, timeout=START_SECONDS, interval=0.2)


class Node:
    def __init__(self, folder: Path, holder: int, tag: str, resolver: str) -> None:
        self.folder, self._tag = folder, tag
        self._enter = ["nsenter", f"--mount=/proc/{holder}/ns/mnt"]
        self._runc = [program("runc"), f"--root={folder}/runc"]
        self._numbers = itertools.count()
        self.containers: dict[str, Container] = {}
        names = (f"{address} {name}.sandmesh.svc\n" for name, address in POD_IPS.items())
        for name, text in {
            "hosts": "".join(names),
            "resolv.conf": f"nameserver {resolver}\n",
        }.items():
            (folder / name).write_text(text)
            (folder / name).chmod(0o644)
        # As systemd leaves it.
        run = self.host_path("/run")
        self.run("mount", "-t", "tmpfs", "--make-shared", "none", run)

    def run(self, *command: str | Path) -> str:
        done = subprocess.run(
            [*self._enter, *command], env=prepare.environment(), capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def host_path(self, path: str) -> Path:
        if path.startswith(_KERNEL_PATHS):
            return Path(path)
        mapped = self.folder / "host" / path.lstrip("/")
        self.run("mkdir", "-p", mapped)
        return mapped

    def start(self, manifests: Manifests, pod: dict, spec: dict) -> Container:
        """Starts one container of a pod, with a new root, mount namespace and cgroup."""
        name = f"{self.folder.name}-{spec['name']}-{next(self._numbers)}"
        bundle = self.folder / name
        bundle.mkdir()
        image = spec["image"].partition(":")[0]
        binds = [
            oci.bind(self.folder / file, {"mountPath": f"/etc/{file}", "readOnly": True})
            for file in ("hosts", "resolv.conf")
        ]
        if foreign := _FOREIGN_IMAGES.get(image):
            binds.append(oci.bind(program(foreign), {"mountPath": f"/usr/bin/{foreign}"}))
            image = "sandmesh"
        volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
        for mount in spec.get("volumeMounts", []):
            binds.append(
                oci.bind(self._make(manifests, pod, volumes[mount["name"]], bundle), mount)
            )
        self.run("buildah", "from", "--pull-never", f"--name={name}", f"{image}:{self._tag}")
        described = json.loads(self.run("buildah", "inspect", name))
        variables = dict(entry.split("=", 1) for entry in described["OCIv1"]["config"]["Env"])
        variables["KUBERNETES_SERVICE_HOST"] = "kubernetes.default.svc"
        on_host = pod["spec"].get("hostNetwork")
        configuration = oci.configuration(
            pod,
            spec,
            root=self.run("buildah", "mount", name),
            variables=variables | environment_of(manifests, pod, spec, HOST_IP),
            binds=binds,
            network=None if on_host else self._network(pod["metadata"]["name"]),
            cgroup=f"/{name}",
        )
        (bundle / "config.json").write_text(json.dumps(configuration))
        with (bundle / "log").open("wb") as log:
            command = [*self._enter, *self._runc, "run", "--keep", f"--bundle={bundle}", name]
            runc = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        address = HOST_IP if on_host else POD_IPS[pod["metadata"]["name"]]
        self.containers[name] = Container(name, spec, address, bundle / "log", runc)
        return self.containers[name]

    def run_hook(self, container: Container, hook: str) -> None:
        command = container.spec["lifecycle"][hook]["exec"]["command"]
        self.run("timeout", str(START_SECONDS), *self._runc, "exec", container.id, *command)

    def pids(self, container: Container) -> list[int]:
        return json.loads(self.run(*self._runc, "ps", "--format=json", container.id)) or []

    def terminate(self, container: Container) -> int:
        """As a rollout does. Returns the exit status."""
        self.run(*self._runc, "kill", container.id, "TERM")
        status = container.wait()
        self.remove(container)
        return status

    def remove(self, container: Container) -> None:
        """Kills all that is in any of its cgroups, and takes its files away."""
        groups = _cgroups_named(container.id)
        wait_until(lambda: not _kill_members(groups), f"{container.id} to die")
        container.runc.kill()
        container.wait()
        self.run(*self._runc, "delete", "--force", container.id)
        self.run("buildah", "rm", container.id)
        del self.containers[container.id]

    def _make(self, manifests: Manifests, pod: dict, volume: dict, bundle: Path) -> Path:
        if "hostPath" in volume:
            return self.host_path(volume["hostPath"]["path"])
        folder = bundle / volume["name"]
        folder.mkdir()
        folder.chmod(0o755 if "secret" in volume else 0o777)
        if secret := volume.get("secret"):
            files = secret_files(manifests, pod["metadata"]["namespace"], secret["secretName"])
            for name, content in files.items():
                (folder / name).write_bytes(content)
                (folder / name).chmod(secret["defaultMode"])
                os.chown(folder / name, 0, pod["spec"].get("securityContext", {}).get("fsGroup", 0))
        return folder

    def _network(self, pod: str) -> Path:
        path, link = self.folder / f"{pod}.net", f"pod-{pod}"
        if not path.exists():
            path.touch()
            script = f"""
                unshare --net=$0 true
                ip link add {link} type veth peer name eth0 netns $0
                ip link set {link} master {_BRIDGE} up
                nsenter --net=$0 sh -ec 'ip link set lo up; ip link set eth0 up
                    ip address add {POD_IPS[pod]}/24 dev eth0'
            """
            self.run("sh", "-ec", script, path)
        return path


def _cgroups_named(name: str) -> list[Path]:
    top = Path("/sys/fs/cgroup")
    return [*top.glob(name), *top.glob(f"*/{name}")]


def _kill_members(groups: list[Path]) -> set[int]:
    lists = (procs for group in groups for procs in group.rglob("cgroup.procs"))
    members = {int(pid) for procs in lists for pid in procs.read_text().split()}
    for pid in members:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    return members


@contextlib.contextmanager
def open_node(tag: str, resolver: str) -> Iterator[Node]:
    with contextlib.ExitStack() as undo:
        # Not /tmp, which may be in memory.
        folder = Path(tempfile.mkdtemp(prefix="sandmesh-pod-", dir="/var/tmp"))
        undo.callback(shutil.rmtree, folder)
        # It holds the mount namespace for as long as its input is open.
        command = ["unshare", "--mount", "sh", "-c", "echo; read _"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        holder = undo.enter_context(subprocess.Popen(command, start_new_session=True, **pipes))
        assert holder.stdout.readline()
        node = Node(folder, holder.pid, tag, resolver)
        node.run(
            "ip", "link", "add", _BRIDGE, "address", "02:00:00:00:77:01", "up", "type", "bridge"
        )
        undo.callback(node.run, "ip", "link", "delete", _BRIDGE)
        node.run("ip", "address", "add", f"{HOST_IP}/24", "dev", _BRIDGE)
        # As on any node of a cluster. Otherwise egress keeps the bridge from passing pods' packets.
        Path(f"/proc/sys/net/ipv4/conf/{_BRIDGE}/forwarding").write_text("1")
        undo.callback(lambda: [node.remove(each) for each in list(node.containers.values())])
        yield node
