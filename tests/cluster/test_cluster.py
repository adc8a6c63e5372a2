"""One cluster, tested in this order, since the last test destroys a node."""

import contextlib
import json
import secrets
import ssl
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh.errors import SandmeshError, UnavailableError
from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.waiting import wait_until
from tests.cluster.cluster import STATELESS, URL, metric, open_cluster, scrape
from tests.cluster.collector import open_collector
from tests.cluster.hosts import ROUTER
from tests.e2e.raw_commands import open_session, run
from tests.support.postgres import PASSWORD as DATABASE_PASSWORD
from tests.transport.fleet import API_KEY, PASSWORD

FETCH = "curl -sS -m 30 https://allowed.test/"


@pytest.fixture(scope="module")
def collector():
    with open_collector() as running:
        yield running


@pytest.fixture(scope="module")
def running(sealed_internet, collector):
    endpoint = f"http://{ROUTER}:{collector.server_port}"
    with open_cluster(sealed_internet, otlp_endpoint=endpoint) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    # Shown only with a failure.
    print(running.log_tails())


@pytest.fixture
def client(cluster):
    with cluster.client() as connected:
        yield connected


@pytest.fixture
def operator(cluster):
    with cluster.operator() as connected:
        yield connected


class Keepsakes:
    """Something in a sandbox's memory, on its disk and in its output."""

    def __init__(self, box):
        self.box, self.word = box, secrets.token_hex().encode()
        self.echo = box.start('read word; echo heard; read more; echo "$word"')
        self.echo.write(self.word + b"\n")
        with contextlib.closing(self.echo.output()) as output:
            assert next(output).data == b"heard\n"
        box.files.write("/home/user/kept", self.word)

    def check(self):
        assert self.box.files.read("/home/user/kept") == self.word
        self.echo.write(b"\n")
        assert b"".join(chunk.data for chunk in self.echo.output()) == b"heard\n%s\n" % self.word


def vms_on(node):
    cgroups = [path for path in leaks.cgroups(node.settings) if path.name.startswith("vm_")]
    return {path.name for path in cgroups}


def http(cluster, url, token, body=None, **headers):
    headers["authorization"] = f"Bearer {token}"
    request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
    trust = ssl.create_default_context(cafile=cluster.ca_file)
    with urllib.request.urlopen(request, context=trust, timeout=120) as response:
        return response.headers, response.read()


@pytest.mark.slow
def test_any_gateway_reaches_a_session_and_one_id_follows_the_request(cluster, client, collector):
    token = client.login("admin", PASSWORD).access_token
    first, second = (f"https://{gateway.host}" for gateway in cluster.replicas("gateway"))
    trace_id = secrets.token_hex(16)
    marks = {"x-request-id": "follow-me", "traceparent": f"00-{trace_id}-{'1' * 16}-01"}
    with client.create() as box:
        url = f"{first}:7070/v1/sandboxes/{box.id}/processes"
        headers, body = http(cluster, url, token, {"argv": ["printf", "abc"]}, **marks)
        session = json.loads(body)["session"]
        url = f"{second}:7071/v1/sessions/{session['id']}/output"
        assert b'"YWJj"' in http(cluster, url, session["token"])[1]

    assert headers["x-request-id"] == "follow-me"
    on_the_way = {"gateway", "controller", "tokens", "worker"}
    logging = {
        json.loads(line)["service"]
        for replica in cluster.fleet.replicas
        for line in replica.log().splitlines()
        if json.loads(line).get("request_id") == "follow-me"
    }
    assert logging == on_the_way

    def traced():
        spans = [pair for pair in collector.spans() if pair[1].trace_id.hex() == trace_id]
        return len({service for service, _ in spans}) == len(on_the_way) and dict(spans)

    spans = wait_until(traced, "a span from each service")
    assert spans["sandmesh-controller"].parent_span_id == spans["sandmesh-gateway"].span_id
    assert spans["sandmesh-worker"].parent_span_id == spans["sandmesh-controller"].span_id


@pytest.mark.slow
def test_telemetry_shows_capacity_and_history_and_no_secret(cluster, client, operator, collector):
    value, variable = secrets.token_hex(), secrets.token_hex()
    client.secrets.create("shown", value, hosts=["allowed.test"])
    controller = cluster.replicas("controller")[0]
    with client.create(allow=["allowed.test"], secrets=["shown"], env={"A": variable}) as box:
        assert box.run(f"{FETCH} # {variable}").exit_code == 0
        node = cluster.node_of(box)
        total = sum(worker.capacity.memory_mib for worker in client.workers.list())
        assert metric(controller, "sandmesh_fleet_memory_bytes", kind="capacity") == total << 20
        assert metric(controller, "sandmesh_fleet_memory_bytes", kind="reserved") == 512 << 20
        assert metric(controller, "sandmesh_sandboxes", state="running") == 1
        assert metric(controller, "sandmesh_workers", state="open") == 2
        assert metric(node.worker, "sandmesh_worker_vms") == 1
        assert metric(node.egress, "sandmesh_egress_decisions_total", verdict="allowed") > 0
    deletes = {"name": "sandmesh_operations_total", "verb": "delete", "reason": "OK"}
    assert sum(metric(each, **deletes) for each in cluster.replicas("controller")) > 0

    def history():
        methods = {e.method.rpartition("/")[2] for e in operator.audit.entries(sandbox_id=box.id)}
        return {"CreateSandbox", "RunProcess", "DeleteSandbox"} <= methods

    wait_until(history, "the deleted sandbox's audit entries")
    told = repr(list(operator.audit.entries(all_projects=True))) + repr(collector.bodies)
    told += "".join(replica.log() + scrape(replica) for replica in cluster.fleet.replicas)
    hidden = [value, variable, API_KEY, PASSWORD, DATABASE_PASSWORD, cluster.s3.secret_key, "eyJhb"]
    assert [secret for secret in hidden if secret in told] == []


@pytest.mark.slow
def test_killing_a_replica_of_each_stateless_service_under_load_fails_no_call(cluster):
    rounds, stop = [0, 0, 0], threading.Event()

    def run_commands(client, box):
        word = secrets.token_hex()
        # A command that ran twice would print its word twice.
        assert box.run(f"echo {word} >> log; grep {word} log").text == f"{word}\n"

    def come_and_go(client, box):
        with client.create(labels={"load": "yes"}) as other:
            other.pause()
            other.wake()

    def start_afresh(client, box):
        with cluster.client() as new:
            assert new.get(box.id).state == "running"
            assert len(new.list(labels={"load": "yes"})) <= 1

    def keep_up(index, work, box_id):
        with cluster.client() as client:
            box = client.get(box_id)
            while not stop.is_set():
                work(client, box)
                rounds[index] += 1

    def see_progress(loads):
        goals = [count + 2 for count in rounds]

        def reached():
            for load in loads:
                assert not load.done(), load.result()
            return all(count >= goal for count, goal in zip(rounds, goals, strict=True))

        wait_until(reached, "every caller to get on", timeout=120)

    with cluster.client() as client, client.create() as box, ThreadPoolExecutor(3) as threads:
        works = enumerate([run_commands, come_and_go, start_afresh])
        loads = [threads.submit(keep_up, index, work, box.id) for index, work in works]
        keepsakes = Keepsakes(box)
        try:
            see_progress(loads)
            # Both in turn, so that whichever a caller was using has been killed.
            for turn in (0, 1):
                victims = [cluster.replicas(service)[turn] for service in STATELESS]
                for victim in victims:
                    victim.stop()
                try:
                    see_progress(loads)
                finally:
                    for victim in victims:
                        victim.start()
                for victim in victims:
                    victim.wait_ready()
        finally:
            stop.set()
        for load in loads:
            load.result()
        keepsakes.check()
        assert client.list(labels={"load": "yes"}) == []


@pytest.mark.slow
def test_sandboxes_run_on_while_the_database_and_the_store_are_down(cluster, client):
    with client.create() as box, cluster.client(retry_timeout=0) as impatient:
        keepsakes = Keepsakes(box)
        same = impatient.get(box.id)
        cluster.postgres.stop()
        try:
            with pytest.raises(UnavailableError) as refused:
                impatient.list()
            assert refused.value.retry_after
            keepsakes.check()
        finally:
            cluster.postgres.start()
        assert box.state == "running"

        cluster.s3.stop()
        try:
            with pytest.raises(UnavailableError) as refused:
                same.suspend()
            assert refused.value.retry_after
            assert box.run("echo on").text == "on\n"
        finally:
            cluster.s3.start()
        box.suspend()


@pytest.mark.slow
def test_draining_a_worker_loses_no_sandbox(cluster, client, operator):
    with client.create(allow=["allowed.test"]) as box:
        node = cluster.node_of(box)
        with operator.create(worker=node.id) as paused:
            keepsakes = [Keepsakes(box), Keepsakes(paused)]
            paused.pause()
            session = open_session(client, box)
            before_the_move = run(client, session, request_id="once")
            try:
                operator.workers.drain(node.id)

                assert run(client, session, request_id="once") == before_the_move
                assert run(client, session, request_id="again")[1] == b"2\n"
                assert vms_on(node) == set()
                assert (box.state, paused.state) == ("running", "paused")
                assert cluster.node_of(box) is cluster.node_of(paused) is cluster.other(node)
                for each in keepsakes:
                    each.check()
                # The other node's proxy has another certificate, under the same root.
                assert box.run(FETCH).exit_code == 0
            finally:
                operator.workers.uncordon(node.id)


@pytest.mark.slow
def test_a_worker_on_an_unfit_host_starts_nothing_and_can_be_drained(cluster, operator):
    def restart(worker, driver):
        worker.stop()
        worker.env["SANDMESH_DRIVER"] = driver
        worker.start()

    def problem():
        return next(each for each in operator.workers.list() if each.id == node.id).problem

    node, workers = cluster.nodes[0], cluster.replicas("worker")
    usual = node.worker.env.get("SANDMESH_DRIVER", "auto")
    for worker in workers:
        if usual != "qemu":
            restart(worker, "qemu")
            worker.wait_ready()
    try:
        with operator.create(worker=node.id) as box:
            keepsakes = Keepsakes(box)
            # It now emulates unasked, and serves over the network.
            restart(node.worker, "auto")
            wait_until(lambda: "not a security boundary" in problem(), "the worker to say why")
            assert (box.run("echo served").text, node.worker.is_ready()) == ("served\n", False)
            with pytest.raises(SandmeshError, match="can start nothing"):
                box.restart()
            operator.workers.drain(node.id)
            assert cluster.node_of(box) is cluster.other(node)
            keepsakes.check()
    finally:
        operator.workers.uncordon(node.id)
        for worker in workers:
            if worker.env["SANDMESH_DRIVER"] != usual:
                restart(worker, usual)
                worker.wait_ready()


@pytest.mark.slow
def test_a_worker_that_is_cut_off_and_returns_runs_nothing_twice(cluster, client, operator):
    with client.create() as running:
        node = cluster.node_of(running)
        with operator.create(worker=node.id) as parked:
            keepsakes = Keepsakes(parked)
            parked.suspend()
            running.run("echo mine > kept; sync")
            with node.host.cut_off():
                wait_until(lambda: running.state == "failed", "its worker to be lost", timeout=120)
                assert running.info.failure.reason == "WORKER_LOST"
                parked.wake()
                with cluster.client(retry_timeout=0) as impatient, pytest.raises(SandmeshError):
                    impatient.get(running.id).restart()
                assert (len(vms_on(node)), len(vms_on(cluster.other(node)))) == (1, 1)

            wait_until(lambda: not vms_on(node), "the worker to stop the VM that was given up")
            wait_until(lambda: all(worker.healthy for worker in client.workers.list()))
            assert (running.state, parked.state) == ("failed", "running")
            assert cluster.node_of(parked) is cluster.other(node)
            keepsakes.check()
            running.restart()
            assert running.run("cat kept").text == "mine\n"


@pytest.mark.slow
def test_verify_passes_on_every_worker(cluster, tmp_path):
    def sandmesh(*arguments, **options):
        env = {"HOME": tmp_path, "SANDMESH_URL": URL, "SANDMESH_CA_FILE": cluster.ca_file}
        command = [sys.executable, "-P", "-m", "sandmesh", *arguments]
        done = subprocess.run(command, env=env, capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    sandmesh("login", input=PASSWORD)
    sites = ["--allowed-site=http://allowed.test", "--blocked-site=http://blocked.test"]
    report = json.loads(sandmesh("verify", "--deployed", "--json", *sites))

    for name in ("vm", "network", "lifecycle"):
        checks = report["boundaries"][name]["checks"]
        passed_on = {check["worker"] for check in checks if check["outcome"] == "passed"}
        assert passed_on == {node.id for node in cluster.nodes}


@pytest.mark.slow
def test_a_suspended_sandbox_outlives_its_worker_and_that_workers_disk(cluster, client):
    with client.create(allow=["allowed.test"]) as box:
        keepsakes = Keepsakes(box)
        ended = box.start("echo over")
        ended.wait()
        node = cluster.node_of(box)
        box.suspend()

        cluster.nodes.remove(node)
        node.destroy()

        box.wake()
        assert cluster.node_of(box) is cluster.nodes[0]
        keepsakes.check()
        assert [chunk.data for chunk in ended.output()] == [b"over\n"]
        assert box.run(FETCH).exit_code == 0
        assert box.run("curl -sS -m 30 https://blocked.test/").exit_code != 0
