"""The emulated overlay's pods, run by runc from the built images, with a real VM."""

import contextlib
import copy
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from sandmesh import Client
from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.internet import layout
from sandmesh_common.settings import load_settings
from tests.kubernetes.images import build_images
from tests.kubernetes.manifests import K8S, Manifests, render
from tests.kubernetes.node import HOST_IP, POD_IPS, Container, Node, open_node
from tests.support.postgres import start_postgres

# The first test waits for the images and for a guest's cold boot.
pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

SERVICES = ("tokens", "controller", "gateway", "egress", "worker")
NODE_HOME = "/var/lib/sandmesh-node"


@dataclass
class Cluster:
    node: Node
    manifests: Manifests
    # Differs from run to run, since it names cgroups, which the whole machine shares.
    home: str
    running: dict[str, Container] = field(default_factory=dict)

    def start(self, name: str) -> Container:
        pod = self.manifests.pod(name)
        [spec] = pod["spec"]["containers"]
        self.running[name] = self.node.start(self.manifests, pod, spec)
        return self.running[name]

    def finish(self, pod: dict, *specs: dict) -> list[tuple[int, str]]:
        """Runs containers side by side, and gives the status and the log of each."""
        started = [self.node.start(self.manifests, pod, spec) for spec in specs]
        ends = [(container.wait(), container.log()) for container in started]
        for container in started:
            self.node.remove(container)
        return ends

    def succeed(self, name: str, part: str = "containers") -> str:
        pod = self.manifests.pod(name)
        ends = self.finish(pod, *pod["spec"][part])
        assert {status for status, _ in ends} == {0}, ends
        return "".join(log for _, log in ends)


def site_overlay(folder: Path, node_settings: dict[str, str]) -> str:
    """The emulated overlay, for a site with no Ingress and a private internet."""
    changes = {
        ("settings", "sandmesh"): {"SANDMESH_PUBLIC_DATA_URL": f"http://{POD_IPS['gateway']}:7071"},
        ("node-settings", "sandmesh-nodes"): node_settings,
    }
    maps = [
        {"name": name, "namespace": namespace, "behavior": "merge"}
        | {"literals": [f"{key}={value}" for key, value in values.items()]}
        for (name, namespace), values in changes.items()
    ]
    resources = [os.path.relpath(K8S / "emulated", folder)]
    text = json.dumps({"resources": resources, "configMapGenerator": maps})
    (folder / "kustomization.yaml").write_text(text)
    return render(folder)


def empty_the_node(cluster: Cluster) -> None:
    """VMs outlive their pods, so it takes the worker's own teardown to end them."""
    for name in ("worker", "egress"):
        if container := cluster.running.get(name):
            with contextlib.suppress(KeyError):
                cluster.node.remove(cluster.node.containers[container.id])
    for name, option in (("worker", "--teardown"), ("egress", "--remove-all")):
        pod = cluster.manifests.pod(name)
        command = ["python", "-m", f"sandmesh_{name}", option]
        [(status, log)] = cluster.finish(pod, pod["spec"]["containers"][0] | {"command": command})
        assert status == 0, log
    assert leaks.everything(load_settings({"SANDMESH_HOME": cluster.home})) == []


@pytest.fixture(scope="module")
def cluster(secrets_folder, sealed_internet, tmp_path_factory):
    with contextlib.ExitStack() as undo:
        node = undo.enter_context(open_node(undo.enter_context(build_images()), layout.DNS))
        site = tmp_path_factory.mktemp("site")
        secrets = shutil.copytree(secrets_folder, site / "secrets")
        postgres = undo.enter_context(start_postgres(HOST_IP))
        for service in ("tokens", "controller"):
            (secrets / "database" / service).write_text(f"{postgres.new_database()}\n")
        home = f"/var/lib/{node.folder.name}-home"
        shutil.copy(sealed_internet.ca_file, node.host_path(f"{home}/egress") / "extra.pem")
        node_settings = {
            "SANDMESH_EGRESS_PRIVATE_RANGES": layout.LISTED_RANGE,
            "SANDMESH_EGRESS_EXTRA_CA": f"{home}/egress/extra.pem",
        }
        overlay = site_overlay(site, node_settings).replace(NODE_HOME, home)
        running = Cluster(node, Manifests(overlay, render(secrets)), home)
        undo.callback(empty_the_node, running)
        for name in ("s3", "egress"):
            running.start(name)
        running.succeed("worker", "initContainers")
        running.succeed("migrate")
        node.run_hook(running.running["s3"], "postStart")
        for name in ("worker", "tokens", "controller", "gateway"):
            running.start(name)
        running.succeed("bootstrap")
        for container in running.running.values():
            container.wait_ready()
        yield running


@pytest.fixture(autouse=True)
def show_logs(cluster):
    """pytest shows them if the test fails."""
    yield
    for name, container in cluster.running.items():
        print(f"== {name}", *container.log().splitlines()[-20:], sep="\n")


@pytest.fixture(scope="module")
def client(cluster, secrets_folder):
    key = (secrets_folder / "admin/api-key").read_text()
    with Client(url=f"http://{POD_IPS['gateway']}:7070", api_key=key) as connected:
        yield connected


@pytest.fixture(scope="module")
def counter(client):
    with client.create("base", allow=["allowed.test", "db.test:5432"]) as box:
        yield Counter.start(box)


def check_policy(box, internet):
    internet.reset()
    script = """
        curl -sS -o /dev/null -w '%{http_code}\n' https://allowed.test/
        head -n 1 </dev/tcp/db.test/5432
        curl -s --resolve "blocked.test:80:$0" -o /dev/null http://blocked.test/
        (: </dev/tcp/db.test/22) 2>/dev/null || echo refused
    """
    result = box.run(["bash", "-c", script, layout.CDN], timeout=120)
    assert result.stdout == b"200\n" + layout.BANNER + b"refused\n", result.stderr
    assert internet.seen(name="allowed.test")
    assert not internet.seen(name="blocked.test")


def test_every_service_answers_its_probes_as_its_manifests_user(cluster):
    users = {}
    for name in SERVICES:
        container = cluster.running[name]
        assert all(map(container.passes, ("startupProbe", "livenessProbe", "readinessProbe")))
        statuses = (Path(f"/proc/{pid}/status").read_text() for pid in cluster.node.pids(container))
        users[name] = {int(status.partition("Uid:")[2].split()[0]) for status in statuses}
    assert users["gateway"] == users["tokens"] == users["controller"] == {64070}
    # Its Envoy is not root.
    assert len(users["egress"] - {0}) == 1


def test_a_sandbox_outlives_a_crash_and_a_rollout_of_its_nodes_pods(cluster, counter, internet):
    first = counter.next()
    check_policy(counter.box, internet)

    for name in ("worker", "egress"):
        cluster.node.remove(cluster.running[name])
    for container in [cluster.start("worker"), cluster.start("egress")]:
        container.wait_ready()
    assert counter.next() == first + 1
    check_policy(counter.box, internet)

    for name in ("egress", "worker"):
        assert cluster.node.terminate(cluster.running[name]) == 0
        cluster.start(name).wait_ready()
    assert counter.next() == first + 2
    # All three pods, and the VMM, have shared one volume.
    image = cluster.node.host_path(f"{cluster.home}/volume") / "worker.xfs"
    assert len(cluster.node.run("losetup", "--associated", image).splitlines()) == 1
    check_policy(counter.box, internet)

    # A new pod can also close what an earlier one opened.
    counter.box.set_policy(allow=[])
    internet.reset()
    assert counter.box.run(["bash", "-c", f": </dev/tcp/{layout.SPEAKER}/5432"]).exit_code == 1
    assert internet.packets() == 0


def test_a_snapshot_goes_to_the_overlays_own_store(cluster, client, counter):
    before = counter.next()
    counter.box.suspend()
    [worker] = client.workers.list()
    assert worker.shared_store
    volumes = cluster.running["s3"].log_path.with_name("data")
    assert sum(path.stat().st_size for path in volumes.glob("sandmesh_*.dat")) > 1 << 20
    assert counter.next() == before + 1


def test_the_first_admin_can_log_in_and_is_in_no_log(cluster, client, secrets_folder):
    password, key = ((secrets_folder / "admin" / n).read_text() for n in ("password", "api-key"))
    printed = cluster.succeed("bootstrap")
    assert "nothing has changed" in printed
    assert client.login("admin", password).access_token
    printed += "".join(container.log() for container in cluster.running.values())
    assert password not in printed
    assert key not in printed


@pytest.mark.parametrize(
    ("overlay", "cause"),
    [("production", "Firecracker needs KVM"), ("development", "set SANDMESH_DRIVER=qemu")],
)
def test_no_other_overlay_starts_a_worker_without_kvm(cluster, secrets_folder, overlay, cause):
    text = render(K8S / overlay).replace(NODE_HOME, f"{cluster.home}-{overlay}")
    other = Cluster(cluster.node, Manifests(text, render(secrets_folder)), "")
    pod = other.manifests.pod("worker")
    [(status, log)] = other.finish(pod, *pod["spec"]["initContainers"])
    [failure] = [line for line in log.splitlines() if line.startswith("failed")]
    assert status == 1
    assert cause in failure


def test_the_doctor_refuses_a_pod_whose_end_would_take_its_vms(cluster):
    pod = copy.deepcopy(cluster.manifests.pod("worker"))
    del pod["spec"]["hostPID"]
    [doctor] = pod["spec"]["initContainers"]
    doctor["securityContext"] = doctor["securityContext"] | {"readOnlyRootFilesystem": False}
    doctor["volumeMounts"] = [
        {"name": mount["name"], "mountPath": mount["mountPath"]}
        for mount in doctor["volumeMounts"]
        if mount["name"] != "home"
    ]
    [(status, log)] = cluster.finish(pod, doctor)
    failures = [line for line in log.splitlines() if line.startswith("failed")]
    assert status == 1
    for fix, failure in zip(
        ("folder of the host's", "bidirectional", "hostPID"), failures, strict=True
    ):
        assert fix in failure


def test_the_workers_pod_can_confine_the_tools_that_import_images(cluster):
    script = """if True:
        import asyncio, pathlib
        from sandmesh_worker.templates.confined_tools import ToolSpec, run_confined
        for tool in ("skopeo", "umoci"):
            print(asyncio.run(run_confined(ToolSpec(pathlib.Path("/tmp")), tool, "--version")))
    """
    pod = cluster.manifests.pod("worker")
    [worker] = pod["spec"]["containers"]
    [(status, log)] = cluster.finish(pod, worker | {"command": ["python", "-c", script]})
    assert status == 0, log
    assert "skopeo version" in log
    assert "umoci version" in log
