"""The real services and VMs, under the supervisor."""

import contextlib
import json
import os
import re
import signal
import urllib.request
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families

from sandmesh import Client
from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.stack import SERVICES, UP_SECONDS
from sandmesh_checks.harness.waiting import wait_until
from tests.support.programs import ROOT

# It lives in the guest's memory alone, so it is proof that the same VM went on.
REMEMBER = "echo kept > /dev/shm/mark"
RECALL = "cat /dev/shm/mark"


@pytest.fixture(scope="module")
def box(client: Client):
    with client.create("base") as sandbox:
        assert sandbox.run(REMEMBER).exit_code == 0
        yield sandbox


def test_status_lists_five_separate_healthy_processes(stack):
    stack.wait_healthy()
    report = stack.status()
    assert {service["name"] for service in report["services"]} == set(SERVICES)
    assert len({service["pid"] for service in report["services"]}) == len(SERVICES)
    assert (report["state"], report["data_url"]) == ("up", stack.data_url)
    assert report["driver"]["name"] in ("firecracker", "qemu")
    assert report["driver"]["reason"]


def ask(stack, service, path):
    host, port = stack.settings.metrics_listen.split(":")
    url = f"http://{host}:{int(port) + SERVICES.index(service)}{path}"
    with urllib.request.urlopen(url, timeout=60) as answer:
        return answer.read().decode()


def test_each_service_has_its_probes_and_the_metrics_that_the_manual_gives_it(stack, box):
    manual = (ROOT / "docs/observability.md").read_text()
    rows = re.findall(r"^\| (`sandmesh_.*?) \| (\w+) \|", manual, re.MULTILINE)
    values = {}
    for service in SERVICES:
        assert ask(stack, service, "/livez") + ask(stack, service, "/readyz") == "alive\nready\n"
        text = ask(stack, service, "/metrics")
        promised = " ".join(names for names, source in rows if source in (service, "all"))
        offered = re.findall(r"^# TYPE (sandmesh_\w+)", text, re.MULTILINE)
        assert set(re.findall(r"sandmesh_\w+", promised)) <= set(offered), service
        assert [name for name in offered if f"`{name}" not in manual] == []
        assert not re.search(r"sbx_|prj_|smk_", text)
        for family in text_string_to_metric_families(text):
            values |= {(service, s.name, *s.labels.values()): s.value for s in family.samples}
        assert values[service, "sandmesh_scrape_errors"] == 0
    assert values["controller", "sandmesh_sandboxes", "running"] >= 1
    assert values["controller", "sandmesh_workers", "open"] == 1
    memory = "controller", "sandmesh_fleet_memory_bytes"
    assert values[*memory, "capacity"] >= values[*memory, "reserved"] > 0
    assert values["worker", "sandmesh_worker_vms"] >= 1


def test_a_request_id_is_in_the_log_of_every_service_that_it_passes(stack, box):
    def post(path, body, **headers):
        request = urllib.request.Request(stack.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=120) as answer:
            return json.load(answer)

    token = post("/v1/tokens:exchange", {"apiKey": stack.api_key})["accessToken"]
    headers = {"authorization": f"Bearer {token}", "x-request-id": "job-42"}
    post(f"/v1/sandboxes/{box.id}/processes", {"argv": ["true", "an-argument"]}, **headers)

    def has_logged(service):
        lines = (line for line in stack.log(service).splitlines() if "job-42" in line)
        return {(e["service"], e["request_id"]) for e in map(json.loads, lines)}

    for service in ("gateway", "tokens", "controller", "worker"):
        assert wait_until(partial(has_logged, service), service) == {(service, "job-42")}
        assert not re.search(f"an-argument|{token}|{stack.api_key}", stack.log(service))


def test_every_killed_process_comes_back_and_the_vm_goes_on(stack, box):
    killed = {name: stack.kill(name) for name in SERVICES}
    stack.wait_healthy()
    assert all(stack.pid(name) != pid for name, pid in killed.items())
    assert box.run(RECALL).text == "kept\n"

    stack.kill("supervisor")
    try:
        assert box.run(RECALL).text == "kept\n"
    finally:
        stack.up()


@pytest.mark.slow
def test_down_leaves_nothing_even_after_crashes_and_needs_no_cache_like_the_next_up(
    stack, client, box, tmp_path
):
    # So that the emptiness below is not that of a search that finds nothing.
    for search in (leaks.mounts, leaks.interfaces, leaks.nft_tables, leaks.cgroups, leaks.jails):
        assert search(stack.settings), search.__name__
    key, emptied = stack.api_key, {"SANDMESH_CACHE": str(tmp_path / "cache")}
    try:
        for name in ("supervisor", "egress"):
            stack.kill(name)
        assert "will wake" in stack.down().stdout
        assert leaks.everything(stack.settings) == []

        # Tests have no network, so nothing can be built again.
        result = stack.cli("up", env=emptied, timeout=UP_SECONDS)
        assert result.returncode == 0, result.stderr
        with client.create("base") as new:
            assert new.run("echo new").text == "new\n"
        for name in ("supervisor", "worker"):
            stack.kill(name)
        assert "will wake" in stack.down().stdout
        assert not (tmp_path / "cache").exists()
    finally:
        stack.up()
    assert stack.api_key == key
    assert box.run(RECALL).text == "kept\n"


@pytest.mark.slow
def test_sigterm_to_every_process_as_at_a_reboot_suspends_the_sandboxes(stack, box):
    try:
        for pid in leaks.processes(stack.settings):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
                os.kill(pid, signal.SIGHUP)
        wait_until(lambda: not leaks.processes(stack.settings), "the stack to end", timeout=300)
        assert leaks.everything(stack.settings) == []
    finally:
        stack.up()
    assert box.state == "running"
    assert box.run(RECALL).text == "kept\n"
