"""The chart on a real cluster of two nodes, with emulated VMs, by the manual's own commands.

The tests share one release, and each leaves it working.
"""

import json
import re
import socket

import pytest

from sandmesh_checks.harness.counter import Counter
from tests.kubernetes.cluster import addons
from tests.kubernetes.load import unbroken_output, under_load
from tests.kubernetes.manual import commands
from tests.kubernetes.release import HOSTS, URL, VERSION, empty_cluster, wait
from tests.kubernetes.uses import check_console, check_https, check_preview

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800), pytest.mark.usefixtures("diagnosed")]

CONTROL = {"gateway": "RunProcess", "tokens": "ExchangeApiKey", "controller": "GetSandbox"}
PROXIED = {"proxyNamespaces": ["traefik"]}
# Prints a line for each connection, before it reads anything.
WITNESS = """if True:
    import socket
    with socket.create_server(("", 8080)) as server:
        while True:
            connection, _ = server.accept()
            print("connected", flush=True)
            with connection:
                connection.recv(4096)
                connection.sendall(b"HTTP/1.1 200 OK\\r\\nContent-Length: 7\\r\\n\\r\\nprivate")
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A development deployment, after all of the manual's steps but the last."""
    with empty_cluster(tmp_path_factory.mktemp("development")) as release:
        push, install, forward, export, _ = commands("docs/kubernetes.md", "Development")
        release.push_images(push)
        release.shell.run(f"{install} {release.for_this_cluster()}")
        release.shell.run(forward)
        release.shell.run(export)
        yield release


@pytest.fixture(scope="module")
def exposed(release):
    """The same, now behind Traefik's Ingress, with a certificate of the chart's making."""
    release.cluster.names["*.sandmesh.test"] = addons.add_traefik(release.cluster)
    release.shell.run("kill %1")
    release.upgrade({"hosts": HOSTS, "expose": {"type": "ingress", **PROXIED}})
    wait(lambda: len(release.pod_ids(*CONTROL)) == len(CONTROL), "the old pods to go")
    notes = release.shell.run("helm get notes sandmesh -n sandmesh")
    *_, printed = map(release.shell.run, re.findall(r"^  (\S.*)", notes, re.M))
    assert printed.endswith("hello\n")
    release.url, release.ca_file = URL, release.home / "sandmesh-ca.crt"
    return release


@pytest.fixture(scope="module")
def counter(exposed):
    """In a sandbox on the second node. The database and the store are on the first."""
    with exposed.operator() as client:
        worker = exposed.worker_on("node-2")
        with client.create(worker=worker, allow=["allowed.test"]) as box:
            yield Counter.start(box)


def test_the_manuals_steps_lead_to_a_command_a_preview_and_https(release):
    steps = commands("docs/kubernetes.md", "Development")
    assert len(steps) <= 6
    assert release.shell.run(steps[-1]).endswith("hello\n")
    with release.client() as client, client.create(allow=["allowed.test"]) as box:
        check_preview(release, box)
        check_https(release, box)
        check_console(release, box)


def test_an_ingress_carries_previews_the_console_and_long_streams(exposed, counter):
    check_preview(exposed, counter.box)
    check_console(exposed, counter.box)
    # Past Traefik's limit on a request.
    assert counter.box.run("sleep 65; echo over", timeout=200).text == "over\n"


def test_the_policies_let_nothing_but_the_proxy_reach_a_gateway(exposed):
    def answers(name, port):
        [pod] = exposed.pods(name)
        with socket.socket() as probe:
            probe.settimeout(3)
            return probe.connect_ex((pod["status"]["podIP"], port)) == 0

    # Workers have their nodes' addresses, so this one is open to all.
    assert answers("controller", 7072)
    for closed in (("gateway", 7070), ("gateway", 9090), ("tokens", 7072), ("postgres", 5432)):
        assert not answers(*closed), closed


def test_each_service_scales_out_and_back_under_load_and_no_call_fails(exposed, counter):
    with under_load(exposed, counter.box.id) as see_progress, unbroken_output(counter.box):
        assert [len(exposed.pods(name)) for name in CONTROL] == [1, 1, 1]
        exposed.scale(3, *CONTROL)
        for name, method in CONTROL.items():
            for pod in exposed.pods(name):
                before = exposed.calls(pod, method)

                def has_worked(pod=pod, method=method, before=before):
                    return exposed.calls(pod, method) > before

                wait(has_worked, f"{pod['metadata']['name']} to take {method}")
        see_progress()
        # So that those which go include the ones that every caller began with.
        for name in CONTROL:
            first = min(exposed.pods(name), key=lambda pod: pod["metadata"]["creationTimestamp"])
            cost = "controller.kubernetes.io/pod-deletion-cost=-1"
            exposed.cluster.kubectl(
                "-n", "sandmesh", "annotate", "pod", first["metadata"]["name"], cost
            )
        exposed.scale(1, *CONTROL)


def test_a_rollout_of_the_nodes_pods_loses_no_sandbox_and_no_output(exposed, counter):
    before, pods = counter.next(), exposed.pod_ids("worker", "egress")
    with unbroken_output(counter.box):
        exposed.cluster.kubectl("-n", "sandmesh-nodes", "rollout", "restart", "daemonset")
        for name in ("worker", "egress"):
            exposed.cluster.wait_for_rollout("sandmesh-nodes", f"daemonset/{name}")
    assert not pods & exposed.pod_ids("worker", "egress")
    assert (counter.next(), exposed.node_of(counter.box)) == (before + 1, "node-2")
    check_https(exposed, counter.box)


def test_an_upgrade_replaces_every_pod_and_no_key_sandbox_or_output(exposed, counter):
    services = (*CONTROL, "worker", "egress")
    before, pods, secrets = counter.next(), exposed.pod_ids(*services), exposed.secrets()
    assert {"controller-keys", "pki-roots", "node-tls", "public-tls"} <= set(secrets)
    exposed.cluster.push_images(f"{VERSION}-next")
    with exposed.client() as client, client.create() as parked:
        kept = Counter.start(parked)
        assert kept.next() == 1
        parked.suspend()
        with unbroken_output(counter.box):
            exposed.upgrade({"image": {"tag": f"{VERSION}-next"}})
            wait(lambda: not pods & exposed.pod_ids(*services), "the old pods to go")
        assert kept.next() == 2
    assert (counter.next(), exposed.node_of(counter.box)) == (before + 1, "node-2")
    assert exposed.secrets() == secrets


def test_the_weekly_renewal_runs_and_leaves_new_certificates_alone(exposed):
    kubectl, secrets = exposed.cluster.kubectl, exposed.secrets()
    kubectl("-n", "sandmesh", "create", "job", "now", "--from=cronjob/renew-certificates")
    kubectl("-n", "sandmesh", "wait", "job/now", "--for=condition=Complete", "--timeout=5m")
    assert exposed.secrets() == secrets


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"settings": {"slot_range": "10.0.0.0/33"}}, "settings.slot_range: "),
        ({"database": {"url": "postgresql://sandmesh:s3cret@postgres/sandmesh"}}, "database.url: "),
        (
            {"store": {"url": "s3://other", "existingSecret": "store"}},
            "store.url: is s3://sandmesh",
        ),
    ],
    ids=["setting", "password", "bucket"],
)
def test_a_wrong_value_fails_by_its_name_and_changes_nothing(exposed, values, named):
    def workloads():
        found = exposed.cluster.get("deployments,daemonsets,statefulsets", "--all-namespaces")
        return [each["spec"] for each in found["items"]]

    before = workloads()
    status, output = exposed.try_upgrade(values)
    assert (status, named in output, "s3cret" in output) == (1, True, False), output
    assert workloads() == before


def test_a_guest_cannot_reach_a_service_whose_address_looks_public(exposed):
    cluster = exposed.cluster
    cluster.add_pull_secret("default")
    container = {"name": "witness", "image": f"{cluster.registry.prefix}/sandmesh:{VERSION}"}
    spec = {
        "containers": [container | {"command": ["python", "-c", WITNESS]}],
        "imagePullSecrets": [{"name": "registry"}],
        "nodeName": "node-1",
    }
    ports = [{"name": f"p{port}", "port": port, "targetPort": 8080} for port in (80, 443, 8080)]
    named = {"apiVersion": "v1", "metadata": {"name": "witness", "labels": {"app": "witness"}}}
    cluster.apply(
        named | {"kind": "Pod", "spec": spec},
        named | {"kind": "Service", "spec": {"selector": {"app": "witness"}, "ports": ports}},
    )
    address = cluster.get("service", "witness")["spec"]["clusterIP"]
    assert address.startswith("34.118.")
    cluster.internet.set_record("moving.test", [address])

    def connections():
        return cluster.kubectl("logs", "witness").stdout.count("connected")

    def answers_on(node, port):
        curl = ("curl", "-qs", "-m", "10", f"http://{address}:{port}/")
        return node.run(*curl, check=False).stdout == "private"

    # The pod is beside one guest, and across the network from the other.
    for node in cluster.nodes:
        for port in (80, 443, 8080):
            wait(lambda node=node, port=port: answers_on(node, port), "the Service to answer")
        seen = connections()
        assert seen >= 3
        with exposed.operator() as client:
            worker = exposed.worker_on(node.name)
            with client.create(worker=worker, allow_public=True, allow=["allowed.test"]) as box:
                urls = [f"http://{address}/", f"http://{address}:8080/"]
                urls += ["http://moving.test/", "https://moving.test/", "http://moving.test:8080/"]
                for url in urls:
                    assert box.run(["curl", "-sSf", "-m", "20", url]).exit_code != 0, url
                check_https(exposed, box)
                denials = box.egress_log(denied_only=True)
        assert connections() == seen
        assert {(each.port, each.reason) for each in denials} == {
            (port, "non_public_address") for port in (80, 443, 8080)
        }


def test_the_nodes_own_nft_lists_the_rules_that_the_images_wrote(exposed, counter):
    """On Debian 12 that is 1.0.6, which some of a newer one's sets would crash."""
    for node in exposed.cluster.nodes:
        print(node.run("nft", "--version").stdout)
        tables = re.findall(r"^table \w+ (\S+)", node.run("nft", "list", "ruleset").stdout, re.M)
        assert "kube-proxy" in tables
        assert [name for name in tables if name.startswith("sandmesh")]


def test_verify_passes_on_both_nodes(exposed):
    (exposed.home / "password").write_text(exposed.secret("first-admin", "password"))
    exposed.shell.run("sandmesh login -u admin <password")
    sites = (
        "allowed-site=https://allowed",
        "blocked-site=https://blocked",
        "blocked-site=https://origin",
    )
    options = " ".join(f"--{site}.test" for site in sites)
    verify = f"env -u SANDMESH_API_KEY sandmesh verify --deployed --json {options} >report.json"
    status, printed = exposed.shell.attempt(verify)
    report = (exposed.home / "report.json").read_text()
    assert status == 0, printed + report
    boundaries = json.loads(report)["boundaries"]
    print(
        {
            name: [each[n] for n in ("passed", "failed", "not_tested")]
            for name, each in boundaries.items()
        }
    )
    workers = {exposed.worker_on(node.name) for node in exposed.cluster.nodes}
    for name in ("vm", "network", "lifecycle"):
        checks = boundaries[name]["checks"]
        assert {check["worker"] for check in checks if check["outcome"] == "passed"} == workers


def test_after_kubectl_drain_a_counter_in_memory_goes_on(exposed, counter):
    before = counter.next()
    drain, uncordon = commands("docs/operations.md", "Remove a node")
    assert exposed.node_of(counter.box) == "node-2"
    with unbroken_output(counter.box):
        exposed.shell.run(drain.replace("NODE", "node-2"))
        # The node goes the moment that the command returns.
        with exposed.cluster.nodes[1].disconnected():
            assert counter.next() == before + 1
            assert exposed.node_of(counter.box) == "node-1"
            check_https(exposed, counter.box)

    exposed.shell.run(uncordon.replace("NODE", "node-2"))
    with exposed.client() as client:
        wait(lambda: all(w.healthy and not w.cordoned for w in client.workers.list()), "its return")


def test_gateway_api_routes_and_monitoring_replace_the_ingress(exposed, counter):
    addons.add_monitoring_kinds(exposed.cluster)
    monitoring = {"namespaces": ["monitoring"], "podMonitors": True, "alerts": True}
    expose = {"type": "gateway", "gateway": {"className": "traefik"}}
    exposed.upgrade({"expose": expose, "monitoring": monitoring})
    assert not exposed.cluster.get("ingresses", "--all-namespaces")["items"]
    assert len(exposed.cluster.get("podmonitors,prometheusrules", "-A")["items"]) == 3
    programmed = ("gateway/sandmesh", "--for=condition=Programmed", "--timeout=5m")
    exposed.cluster.kubectl("-n", "sandmesh", "wait", *programmed)
    assert exposed.shell.run("sandmesh run -- echo hello").endswith("hello\n")
    check_preview(exposed, counter.box)
