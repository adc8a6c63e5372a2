"""Harbor's oracle on the native environment."""

import json
import signal

import pytest

from sandmesh_checks.harness.waiting import wait_until
from tests.frameworks.environment import Environment
from tests.providers.files import write_files

pytestmark = pytest.mark.slow

OURS = {"sandmesh/harness": "harbor"}
RUN = (
    *("run", "--env=sandmesh.providers.harbor:SandmeshEnvironment", "--agent=oracle"),
    *("--path=tasks", "--jobs-dir=jobs", "--job-name=job", "--yes", "--quiet"),
)
# The size of `base`, for the build too, so that the stack boots no other.
BUILD = ("--ek=build_allow=api.test", "--ek=memory_mib=512")
SMALL = 'cpus = 1\nmemory_mb = 512\nstorage_mb = 4096\nworkdir = "/app"\nenv = {GREETING = "hi"}'
ALLOWLIST = 'network_mode = "allowlist"\nallowed_hosts = ["allowed.test"]'
# The size of `docker`, likewise.
UNDER_DOCKER = ("--ek=build_allow=registry.test", "--ek=memory_mib=1024", "--ek=disk_mib=10240")
# Harbor runs its commands with bash.
BUSYBOX = """
    FROM registry.test/busybox
    USER root
    RUN printf '#!/bin/sh\\nexec sh "$@"' > /bin/bash && chmod +x /bin/bash
"""
REWARD = "/logs/verifier/reward.txt"
NO_NETWORK = 'network_mode = "no-network"'


@pytest.fixture
def harbor(tmp_path, native_variables, online_client):
    yield Environment("harbor", tmp_path, native_variables)
    online_client.purge(labels=OURS)


def write_task(harbor, name, config, solution, check, environment):
    files = {
        "task.toml": config,
        "instruction.md": "Do as the solution does.",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n(set -ex\n{check}\n)\necho $((!$?)) > {REWARD}",
    }
    folder = write_files(harbor.home / "tasks" / name, files)
    write_files(folder / "environment", environment)


def trials_of(harbor):
    """Each trial's folder, once all are seen to have scored 1.0."""
    folders = sorted(path.parent for path in (harbor.home / "jobs/job").glob("*/result.json"))
    for folder in folders:
        result = json.loads((folder / "result.json").read_text())
        logs = {path.name: path.read_text() for path in folder.rglob("*.txt")}
        assert result["exception_info"] is None, result["exception_info"]["exception_traceback"]
        assert result["verifier_result"]["rewards"] == {"reward": 1.0}, logs
    return folders


def built(client):
    return [each for each in client.templates.list() if each.name.startswith("eval-")]


def test_dockerfile_tasks_share_a_build_and_reach_only_what_each_phase_allows(
    harbor, internet, online_client
):
    dockerfile = """
        FROM base
        USER root
        RUN curl -sS https://api.test/build > /page
    """
    configs = {
        "none": f"[environment]\n{SMALL}\n{NO_NETWORK}",
        "control": f"[environment]\n{SMALL}\n{ALLOWLIST}",
        "phases": f"[environment]\n{SMALL}\n{ALLOWLIST}\n[agent]\n{NO_NETWORK}",
    }
    for name, config in configs.items():
        visit = f"curl -sm 60 https://allowed.test/{name}-$0 https://api.test/{name}-$0 || :"
        solution = f"""
            echo $GREETING $PWD $(whoami) > answer; sh -c '{visit}' agent
            ln -s oracle.txt /logs/agent/inside; ln -s ../config.json /logs/agent/outside
        """
        check = f"sh -c '{visit}' verifier; test -s /page; test \"$(cat answer)\" = 'hi /app root'"
        write_task(harbor, name, config, solution, check, {"Dockerfile": dockerfile})
    harbor.run("harbor", *RUN, *BUILD)
    links = [path.name for each in trials_of(harbor) for path in each.glob("agent/*side")]
    assert links == ["inside"] * 3
    assert sorted(seen.name + seen.path for seen in internet.seen(kind="http")) == [
        "allowed.test/control-agent",
        "allowed.test/control-verifier",
        "allowed.test/phases-verifier",
        "api.test/build",
    ]
    assert len(built(online_client)) == 1
    assert online_client.list(labels=OURS) == []


@pytest.mark.timeout(900)
def test_two_services_reach_each_other_and_only_what_each_phase_allows(
    harbor, busybox_registry, internet, online_client
):
    compose = """
        services:
          web: {image: registry.test/busybox, volumes: ["./price:/srv/app/price:ro"]}
    """
    config = f"""
        [environment]
        env = {{GREETING = "two\\nlines $$"}}
        {NO_NETWORK}
        [verifier]
    """
    visit = "wget -qO- http://allowed.test/{0}; wget -qO- http://registry.test/{0}; :".format
    solution = f"until wget -qO answer http://web:8080/price; do sleep 1; done; {visit('agent')}"
    check = f"""
        test "$(cat answer)" = '$42'; test "$GREETING" = 'two\nlines $$'
        set +e; {visit("verifier")}
    """
    environment = {"docker-compose.yaml": compose, "Dockerfile": BUSYBOX, "price": "$42"}
    write_task(harbor, "shop", config + ALLOWLIST, solution, check, environment)
    harbor.run("harbor", *RUN, *UNDER_DOCKER, timeout=800)
    assert len(trials_of(harbor)) == 1
    visits = [seen.name + seen.path for seen in internet.seen(kind="http")]
    assert visits == ["allowed.test/verifier"]
    assert online_client.list(labels=OURS) == []


@pytest.mark.timeout(900)
def test_attempts_are_forks_of_one_healthy_project_whose_sidecar_gives_artifacts(
    harbor, busybox_registry, online_client
):
    compose = """
        services:
          web:
            image: registry.test/busybox
            command: sh -c 'cat /proc/sys/kernel/random/uuid > boot && exec httpd -f -p 8080'
            healthcheck: {test: [CMD, test, -s, boot], interval: 15s, retries: 10}
    """
    config = """
        artifacts = [{source = "/tmp/collected", service = "web"}]
        [verifier]
        collect = [{service = "web", command = "cp boot /tmp/collected"}]
    """
    environment = {"docker-compose.yaml": compose, "Dockerfile": BUSYBOX}
    write_task(harbor, "drawn", config, "wget http://web:8080/boot", "test -s boot", environment)
    harbor.run("harbor", *RUN, *UNDER_DOCKER, "--n-attempts=2", timeout=800)
    first, second = ((each / "artifacts/tmp/collected").read_text() for each in trials_of(harbor))
    assert first == second != ""
    assert online_client.list(labels=OURS) == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_build_is_cancelled(harbor, internet, online_client, number):
    dockerfile = "FROM base\nRUN curl -sS https://api.test/building && sleep 600"
    write_task(harbor, "slow", f"[environment]\n{SMALL}", ":", ":", {"Dockerfile": dockerfile})
    before = built(online_client)
    with harbor.start("harbor", *RUN, *BUILD) as run:
        try:
            wait_until(lambda: internet.seen(path="/building"), "the build's step", timeout=200)
            run.send_signal(number)
            run.communicate(timeout=60)
        finally:
            run.kill()
    wait_until(lambda: not online_client.quota.get().used.builds, "the build to end")
    assert (built(online_client), online_client.list(labels=OURS)) == (before, [])


def test_what_a_sandbox_cannot_give_is_refused_by_name(tmp_path):
    refused = {
        "gpus = 1": "does not support GPU",
        'os = "windows"': "does not support Windows",
        'network_mode = "allowlist"\nallowed_hosts = ["203.0.113.10"]': "IPv4 addresses",
    }
    program = """if True:
        import sys, tomllib
        from pathlib import Path
        from harbor.models.task.config import EnvironmentConfig
        from harbor.models.trial.paths import TrialPaths
        from sandmesh.providers.harbor import SandmeshEnvironment

        for text in sys.argv[1:]:
            config = EnvironmentConfig(docker_image="any", **tomllib.loads(text))
            arguments = (Path(), "task", "trial", TrialPaths(Path()), config)
            try:
                SandmeshEnvironment(*arguments, network_policy=config.resolve_baseline())
            except (RuntimeError, ValueError) as error:
                print(error)
    """
    harbor = Environment("harbor", tmp_path, {})
    lines = harbor.run("python", "-c", program, *refused).splitlines()
    assert [words in line for words, line in zip(refused.values(), lines, strict=True)] == [
        True
    ] * 3
