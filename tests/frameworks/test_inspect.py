"""Inspect AI on the native provider, which it finds by its entry point."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import wait_until
from tests.frameworks.environment import Environment
from tests.providers.files import write_files

pytestmark = pytest.mark.slow

PROGRAMS = Path(__file__).with_name("inspect_programs")
CHECKS = 50
OURS = {"sandmesh/harness": "inspect"}
EVAL = ("eval", "--display=plain", "--log-format=json", "--log-dir=logs", "--model=mockllm/model")


@pytest.fixture
def inspect(tmp_path, native_variables, online_client):
    shutil.copy(PROGRAMS / "tasks.py", tmp_path)
    yield Environment("inspect", tmp_path, native_variables)
    online_client.purge(labels=OURS)


def failures_of_self_check(inspect, samples, *config, timeout=280):
    inspect.run("python", PROGRAMS / "self_check.py", samples, *config, timeout=timeout)
    lines = (inspect.home / "checks.jsonl").read_text().splitlines()
    errors = {each["name"]: each["error"] for each in map(json.loads, lines)}
    assert len(errors) == CHECKS
    return {name: error for name, error in errors.items() if error}


def samples_of(inspect):
    (path,) = (inspect.home / "logs").glob("*_*.json")
    log = json.loads(path.read_text())
    assert log["status"] == "success", log.get("error")
    return {each["id"]: each["scores"]["wrote_the_target"] for each in log["samples"]}


def wait_for_two_commands(client, harness):
    def both_sleep():
        assert harness.poll() is None, harness.stdout.read()
        boxes = client.list(labels=OURS, state="running")
        argvs = [process.info.argv for box in boxes for process in box.processes()]
        return sum("sleep 600" in argv for argv in argvs) == 2

    wait_until(both_sleep, "both samples' commands", timeout=200, interval=0.5)


def test_the_self_check_passes_whole(inspect, online_client):
    assert failures_of_self_check(inspect, 1) == {}
    assert online_client.list(labels=OURS) == []


@pytest.mark.timeout(1500)
def test_the_self_check_passes_whole_in_a_container(inspect, busybox_registry, online_client):
    files = {
        "compose.yaml": """
            services:
              default: {build: ., command: tail -f /dev/null, init: true, network_mode: none}
              other: {image: registry.test/busybox, network_mode: none}
            x-sandmesh: {build_allow: [registry.test], memory_mib: 1024, disk_mib: 10240}
        """,
        # Debian's busybox has no adduser.
        "adduser": """
            #!/bin/sh
            [ "$1" = --help ] && exec echo BusyBox
            echo "$2:x:$((2000 + $(wc -l < /etc/passwd))):2000::/:/bin/sh" >> /etc/passwd
        """,
        "Dockerfile": """
            FROM registry.test/busybox
            USER root
            COPY --chmod=755 adduser /bin/
            RUN mkdir -p /usr/bin && busybox --install -s /bin && busybox --install -s /usr/bin
            USER app
        """,
    }
    compose = write_files(inspect.home / "project", files) / "compose.yaml"
    # Two samples share the checks, whose 160 calls each start runc in an emulated guest.
    assert failures_of_self_check(inspect, 2, compose, timeout=1400) == {}
    assert online_client.list(labels=OURS) == []


def test_each_sample_gets_its_own_configuration_and_network(inspect, internet, online_client):
    compose = """
        services:
          default:
            image: base
            x-local: true
            user: root
            working_dir: /srv/${SAMPLE_METADATA_COLOUR}
            network_mode: none
    """
    folder = write_files(inspect.home / "project", {"compose.yaml": compose})
    inspect.run("inspect", *EVAL, "tasks.py@each_kind", "-T", f"folder={folder}")
    scores = samples_of(inspect)
    assert [score["value"] for score in scores.values()] == ["C"] * 4, scores
    assert len(internet.seen(kind="http")) == 1
    assert online_client.list(labels=OURS) == []


def test_kept_sandboxes_stay_until_the_cleanup_command(inspect, online_client):
    task = ("tasks.py@one_command", "-T", "command=echo done > answer")
    output = inspect.run("inspect", *EVAL, *task, "--no-sandbox-cleanup", "--max-samples=1")
    kept = online_client.list(labels=OURS)
    wait_until(lambda: kept[0].state == "suspended", "the first sample to give its room back")
    assert [(box.id in output, box.info.lifecycle.expire_time) for box in kept] == [
        (True, None)
    ] * 2
    with online_client.create() as other:
        assert "deleted: 2" in inspect.run("inspect", "sandbox", "cleanup", "sandmesh")
        assert other.state == "running"
    assert online_client.list(labels=OURS) == []


def test_ctrl_c_during_commands_leaves_no_sandbox(inspect, online_client):
    with inspect.start("inspect", *EVAL, "tasks.py@one_command", "-T", "command=sleep 600") as run:
        try:
            wait_for_two_commands(online_client, run)
            run.send_signal(signal.SIGINT)
            run.communicate(timeout=60)
        finally:
            run.kill()
    assert online_client.list(labels=OURS) == []


def test_the_sandboxes_of_a_killed_harness_expire(inspect, online_client):
    with inspect.start("inspect", *EVAL, "tasks.py@one_command", "-T", "command=sleep 600") as run:
        try:
            wait_for_two_commands(online_client, run)
        finally:
            run.kill()
    assert len(online_client.list(labels=OURS)) == 2
    wait_until(lambda: not online_client.list(labels=OURS), "them to expire", interval=0.5)
