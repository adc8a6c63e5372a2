"""The real commands and supervisor, over services whose faults each test chooses."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from sandmesh._backoff import JITTER
from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.stack import SERVICES, is_alive, start_stack
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_local import limits
from sandmesh_local.stack import processes
from sandmesh_local.stack.layout import freeze_settings
from sandmesh_local.stack.users import uid_of
from sandmesh_local.supervisor import restart_delay
from tests.local.commands import run_as_nobody, user_of
from tests.local.fakes import FakeServices

STOP_ORDER = [
    "park",
    "stop gateway",
    "stop controller",
    "stop worker",
    "teardown",
    "stop egress",
    "stop tokens",
]


@pytest.fixture
def fakes(tmp_path):
    return FakeServices(tmp_path)


@pytest.fixture
def unstarted(fakes):
    with start_stack(fakes.env, up=False) as stack:
        fakes.logs = stack.home / "logs"
        yield stack


@pytest.fixture(scope="module")
def shared_fakes(tmp_path_factory):
    return FakeServices(tmp_path_factory.mktemp("fakes"))


@pytest.fixture(scope="module")
def running(shared_fakes):
    with start_stack(shared_fakes.env) as stack:
        yield stack


@contextlib.contextmanager
def background(stack, *args, cwd=None):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(["sandmesh", *args], env=stack.env, cwd=cwd, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def pids(stack):
    return {name: stack.pid(name) for name in SERVICES}


def test_the_restart_delay_starts_at_nothing_and_grows_to_a_bound():
    delays = [restart_delay(crashes) for crashes in (*range(12), 10**6)]
    assert delays[0] == 0 < delays[1] < delays[2]
    assert 1 <= delays[-1] / limits.RESTART_BACKOFF_SECONDS[1] <= 1 + JITTER


def test_a_second_up_changes_nothing_and_says_which_settings_it_did_not_apply(running):
    before, key = pids(running), running.api_key
    result = running.cli("up", env={"SANDMESH_LISTEN": "127.0.0.1:9"})
    assert result.returncode == 0, result.stderr
    assert "other values of: listen." in result.stderr
    assert running.url in result.stdout
    assert running.url in (running.home / "profile.toml").read_text()
    assert "EMULATED: a test chose it" in result.stdout
    assert "not a security boundary" in result.stderr
    assert (pids(running), running.api_key) == (before, key)


def test_secrets_and_logs_are_for_root_alone(running):
    for name in ("profile.toml", "local/credentials.json", "logs/worker.log"):
        assert (running.home / name).stat().st_mode & 0o777 == 0o600


def test_status_needs_no_privilege(running):
    result = run_as_nobody(["status", "--json"], running.env)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert {service["name"]: service["pid"] for service in report["services"]} == pids(running)
    assert (report["state"], report["url"]) == ("up", running.url)
    assert report["driver"]["name"] == "fake"


def test_a_crash_loop_shows_in_status_and_ends_with_its_cause(running, shared_fakes):
    shared_fakes.set_fault("tokens.misconfigured", "the key is \x1b[31mgone")
    running.kill("tokens")
    wait_until(lambda: "gone" in running.cli("status").stdout, "status to give the cause")
    result = running.cli("status")
    assert result.returncode == 1
    assert "\x1b" not in result.stdout
    shared_fakes.set_fault("tokens.misconfigured", "")
    running.wait_healthy()


@pytest.mark.parametrize("service", ["egress", "controller"])
def test_a_restarted_service_keeps_the_settings_of_its_peers(running, service):
    file = running.home / "sandmesh.toml"
    file.write_text("this is not TOML")
    try:
        killed = running.kill(service)
        running.wait_healthy()
        assert running.pid(service) != killed
        assert running.status()["state"] == "up"
    finally:
        file.unlink()


def test_a_full_log_is_cut_back_and_its_end_is_kept(running):
    log = running.home / "logs" / "worker.log"
    with log.open("ab") as file:
        file.write(b"x" * limits.MAX_LOG_BYTES + b"the end\n")
    older = log.with_name("worker.log.1")
    wait_until(older.exists)
    assert log.stat().st_size < 1000
    assert older.stat().st_size <= limits.MAX_LOG_BYTES
    assert older.read_bytes().endswith(b"the end\n")


def test_up_adopts_the_services_of_a_killed_supervisor(running):
    before = pids(running)
    running.kill("supervisor")
    os.kill(before.pop("gateway"), signal.SIGKILL)
    assert running.status()["state"] == "degraded"
    running.up()
    assert pids(running).items() > before.items()
    assert len(leaks.processes(running.settings)) == len(SERVICES) + 1
    adopted = running.kill("worker")
    running.wait_healthy()
    assert running.pid("worker") != adopted


def test_what_a_service_leaves_running_or_in_its_folder_ends_with_it(running):
    uid = uid_of(running.settings, "tokens")
    deep = running.settings.run_dir / "services/tokens/run" / ("d/" * 1500)
    subprocess.run(["mkdir", "-p", deep], check=True)
    with subprocess.Popen(["sleep", "infinity"], user=uid, group=uid) as left:
        try:
            running.kill("tokens")
            running.wait_healthy()
            assert left.poll() == -signal.SIGKILL
        finally:
            left.kill()
    assert not deep.exists()


def test_a_service_cannot_pass_for_another_by_its_command_line(running):
    marks = ["-X", f"sandmesh_stack={running.settings.stack_id}", "-m", "sandmesh_worker", "--x"]
    command = ["sh", "-c", "read line", *marks]
    for uid, is_found in ((0, True), (uid_of(running.settings, "gateway"), False)):
        with subprocess.Popen(command, user=uid, stdin=subprocess.PIPE, start_new_session=True):
            assert bool(processes.find(running.settings, "worker", "--x")) == is_found


@pytest.mark.slow
def test_up_replaces_services_that_run_as_root_and_spares_their_vms(unstarted, fakes, monkeypatch):
    for name, value in unstarted.env.items():
        monkeypatch.setenv(name, value)
    freeze_settings(unstarted.settings)
    old = [processes.start(unstarted.settings, name) for name in ("tokens", "worker")]
    unstarted.up()
    assert all(process.ended() for process in old)
    assert user_of(unstarted.pid("tokens")) == uid_of(unstarted.settings, "tokens") != 0
    assert "teardown" not in fakes.events()


def test_up_works_after_the_first_key_is_revoked(running, shared_fakes):
    shared_fakes.set_fault("revoked")
    try:
        assert "key has been revoked" in running.up().stderr
    finally:
        shared_fakes.set_fault("revoked", "")


@pytest.mark.slow
def test_concurrent_ups_from_a_hostile_folder_start_one_of_each(unstarted, fakes, tmp_path):
    hostile = tmp_path / "hostile"
    hostile.mkdir()
    for module in ("grpc", "sandmesh_worker", "sandmesh_local", "sitecustomize"):
        (hostile / f"{module}.py").write_text("raise SystemExit('imported from the cwd')")
    with contextlib.ExitStack() as undo:
        ups = [undo.enter_context(background(unstarted, "up", cwd=hostile)) for _ in range(3)]
        for up in ups:
            output, _ = up.communicate()
            assert up.returncode == 0, output
    starts = [event for event in fakes.events() if event.startswith("start")]
    assert sorted(starts) == sorted(f"start {name}" for name in SERVICES)

    # Nothing that a closing terminal signals includes the stack.
    for name in ("supervisor", *SERVICES):
        assert os.getsid(unstarted.pid(name)) == unstarted.pid(name)

    # Giving up for one sandbox would wake the others, on a host that is going down.
    fakes.set_fault("park", "sbx_1: the disk is full")
    unstarted.kill("supervisor", signal.SIGTERM)
    wait_until(lambda: not leaks.everything(unstarted.settings), "the stack to be gone")
    assert fakes.events()[-len(STOP_ORDER) :] == STOP_ORDER
    assert unstarted.cli("status").returncode == 3


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("egress.misconfigured", "sandmesh: the cause"),
        ("controller.crash", "the controller service keeps ending: RuntimeError: the cause;"),
    ],
)
def test_a_service_that_cannot_start_fails_up_and_stops_the_rest(unstarted, fakes, fault, expected):
    fakes.set_fault(fault, "the cause")
    result = unstarted.cli("up")
    assert result.returncode == 1
    assert expected in result.stderr.splitlines()[-1]
    assert leaks.everything(unstarted.settings) == []


def test_an_interrupted_up_undoes_itself(unstarted, fakes):
    fakes.set_fault("worker.hang")
    with background(unstarted, "up") as up:
        wait_until(lambda: "start worker" in fakes.events())
        up.send_signal(signal.SIGTERM)
        up.communicate()
    assert up.returncode == 130
    assert leaks.everything(unstarted.settings) == []


@pytest.mark.slow
def test_a_failed_up_spares_the_vms_of_an_earlier_one_and_down_removes_them(unstarted, fakes):
    unstarted.up()
    unstarted.kill("supervisor")
    unstarted.kill("controller")
    fakes.set_fault("controller.misconfigured")
    assert unstarted.cli("up").returncode == 1
    assert "teardown" not in fakes.events()
    assert leaks.processes(unstarted.settings) == {}

    fakes.set_fault("controller.misconfigured", "")
    unstarted.down()
    assert {"park", "teardown"} <= set(fakes.events())
    assert leaks.everything(unstarted.settings) == []


@pytest.mark.slow
def test_down_keeps_the_stack_when_a_sandbox_cannot_be_suspended_unless_forced(unstarted, fakes):
    unstarted.up()
    fakes.set_fault("park", "sbx_1: the disk is full")
    result = unstarted.cli("down")
    assert result.returncode == 1
    assert "sbx_1: the disk is full" in result.stderr
    assert "--force" in result.stderr
    assert fakes.events()[-2:] == ["park", "unpark"]
    assert all(map(is_alive, pids(unstarted).values()))

    unstarted.down("--force")
    assert fakes.events()[-len(STOP_ORDER) :] == STOP_ORDER
    assert leaks.everything(unstarted.settings) == []


@pytest.mark.slow
def test_up_never_passes_off_another_releases_services_as_its_own(unstarted):
    unstarted.up()
    before = pids(unstarted)
    # As after the `up` of 0.1.0.
    (unstarted.settings.run_dir / "local" / "release").unlink()
    result = unstarted.cli("up")
    assert (result.returncode, result.stdout, pids(unstarted)) == (1, "", before)
    assert "another release" in result.stderr
    assert "`sandmesh down`" in result.stderr

    unstarted.kill("supervisor")
    unstarted.up()
    assert not any(map(is_alive, before.values()))


@pytest.mark.slow
def test_down_says_when_its_clean_up_failed(unstarted, fakes):
    unstarted.up()
    fakes.set_fault("teardown", "a cgroup is busy")
    result = unstarted.cli("down")
    assert result.returncode == 1
    assert "clean-up failed: a cgroup is busy" in result.stderr
    assert leaks.processes(unstarted.settings) == {}


@pytest.mark.slow
def test_sigterm_in_the_foreground_does_what_a_forced_down_does(unstarted, fakes):
    fakes.set_fault("park", "sbx_1: the disk is full")
    with background(unstarted, "up", "--foreground") as up:
        assert any("Ctrl-C" in line for line in up.stdout)
        up.send_signal(signal.SIGTERM)
        output, _ = up.communicate()
    assert up.returncode == 0, output
    assert fakes.events()[-len(STOP_ORDER) :] == STOP_ORDER
    assert leaks.everything(unstarted.settings) == []
