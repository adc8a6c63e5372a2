"""A release of the chart on the real cluster, and its user."""

import base64
import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sandmesh import Client, Sandbox
from sandmesh_checks.harness.internet import layout
from sandmesh_checks.harness.waiting import wait_until
from tests.kubernetes.chart import CHART
from tests.kubernetes.cluster import Cluster, addons, start_cluster
from tests.kubernetes.manual import Shell, commands, open_shell

VERSION = re.search(r"^version: (.+)", (CHART / "Chart.yaml").read_text(), re.M)[1]
HOSTS = {name: f"{name}.sandmesh.test" for name in ("api", "data", "previews")}
URL = f"https://{HOSTS['api']}"


@dataclass
class Release:
    cluster: Cluster
    shell: Shell
    home: Path
    url: str = "http://127.0.0.1:7070"
    ca_file: Path | None = None

    @property
    def data_url(self) -> str:
        return self.url.replace(HOSTS["api"], HOSTS["data"]).replace(":7070", ":7071")

    def write(self, name: str, values: dict) -> str:
        """Writes values to a file, and returns Helm's option for it."""
        (self.home / name).write_text(json.dumps(values))
        return f"--values {name}"

    def for_this_cluster(self) -> str:
        """Values for nodes without KVM, a registry with a login, and the test internet."""
        registry = self.cluster.registry
        values = {
            "nodes": {"emulate": True},
            "image": {"username": registry.username, "password": registry.password},
            "settings": {"egress_private_ranges": layout.LISTED_RANGE},
            "trustedRoots": {"egress": self.cluster.internet.ca_file.read_text()},
        }
        return self.write("cluster.json", values)

    def push_images(self, command: str) -> None:
        """Runs that step with the options that a machine without a public registry needs."""
        assert command == "scripts/build-images --push $REGISTRY"
        self.cluster.push_images(VERSION)

    def try_upgrade(self, values: dict) -> tuple[int, str]:
        [_, upgrade] = commands("docs/operations.md", "Upgrade")
        return self.shell.attempt(f"{upgrade} {self.write('change.json', values)}")

    def upgrade(self, values: dict) -> None:
        status, output = self.try_upgrade(values)
        assert status == 0, output

    def secrets(self) -> dict[str, dict[str, str]]:
        """The data of those that Helm does not own."""
        found = self.cluster.get("secrets", "-A", "--selector=app.kubernetes.io/managed-by!=Helm")
        return {
            each["metadata"]["name"]: each["data"]
            for each in found["items"]
            if each["metadata"]["namespace"].startswith("sandmesh") and "helm" not in each["type"]
        }

    def secret(self, name: str, key: str) -> str:
        data = self.cluster.get("-n", "sandmesh", "secret", name)["data"]
        return base64.b64decode(data[key]).decode()

    def client(self) -> Client:
        key = self.secret("first-admin", "api-key")
        return Client(url=self.url, api_key=key, ca_file=self.ca_file)

    def operator(self) -> Client:
        with self.client() as client:
            login = client.login("admin", self.secret("first-admin", "password"))
        return Client(url=self.url, access_token=login.access_token, ca_file=self.ca_file)

    def pods(self, name: str) -> list[dict]:
        return self.cluster.get("pods", "-A", f"--selector=app.kubernetes.io/name={name}")["items"]

    def pod_ids(self, *names: str) -> set[str]:
        return {pod["metadata"]["uid"] for name in names for pod in self.pods(name)}

    def scale(self, replicas: int, *names: str) -> None:
        """Returns when there are exactly so many pods of each, and they are ready."""
        self.cluster.kubectl("-n", "sandmesh", "scale", "deploy", *names, f"--replicas={replicas}")
        for name in names:
            self.cluster.wait_for_rollout("sandmesh", f"deployment/{name}")
            wait(lambda name=name: len(self.pods(name)) == replicas, f"{replicas} of {name}")

    def calls(self, pod: dict, method: str) -> float:
        """How many calls of that method the pod has answered."""
        [node] = [each for each in self.cluster.nodes if each.name == pod["spec"]["nodeName"]]
        text = node.run("curl", "-qsSf", f"http://{pod['status']['podIP']}:9090/metrics").stdout
        counts = re.findall(rf'^sandmesh_calls_total{{.*/{method}",reason="OK"}} (.+)', text, re.M)
        return sum(map(float, counts))

    def node_of(self, box: Sandbox) -> str:
        with self.client() as client:
            worker_id = client.get(box.id).info.worker_id
            return next(each.host for each in client.workers.list() if each.id == worker_id)

    def worker_on(self, node: str) -> str:
        with self.client() as client:
            return next(each.id for each in client.workers.list() if each.host == node)


def wait(condition, what: str):
    return wait_until(condition, what, timeout=600, interval=1)


@contextlib.contextmanager
def empty_cluster(folder: Path) -> Iterator[Release]:
    with start_cluster(folder / "cluster") as cluster:
        addons.enforce_network_policies(cluster)
        environment = cluster.environment | {"REGISTRY": cluster.registry.prefix}
        with open_shell(folder / "home", environment) as shell:
            try:
                yield Release(cluster, shell, folder / "home")
            except BaseException:
                print(cluster.diagnosis())
                raise
