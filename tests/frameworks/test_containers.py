"""What both providers ask of a container and no harness's own checks cover, under a real Docker."""

import asyncio

import pytest
import pytest_asyncio

from sandmesh import StateError
from sandmesh.providers.containers import run_as_root
from sandmesh.providers.inspect_config import plan_for
from sandmesh.providers.launcher import Launcher
from sandmesh.providers.services import Command, UnknownUserError
from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_guest.trust.locations import BUNDLE

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900), pytest.mark.asyncio(loop_scope="module")]

SERVICE = {
    "image": "registry.test/busybox",
    "network_mode": "none",
    "init": True,
    "cap_drop": ["ALL"],
    "security_opt": ["no-new-privileges"],
    "pids_limit": 77,
    "environment": {"PIP_CERT": "own"},
}
# The size of `docker`, so that the stack boots no other.
OPTIONS = {"build_allow": ["registry.test"], "memory_mib": 1024, "disk_mib": 10240, "fork": False}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def container(online_stack, busybox_registry):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SANDMESH_URL", online_stack.url)
        patch.setenv("SANDMESH_API_KEY", online_stack.api_key)
        launcher = Launcher.current("test")
    try:
        plan = plan_for({"services": {"default": SERVICE}, "x-sandmesh": OPTIONS}, {})
        yield (await launcher.launch(plan, "task", "a")).services["default"]
    finally:
        await launcher.close()


def shell(script, **options):
    return Command(["sh", "-c", script], **options)


async def sleepers(container):
    """The seconds of each `sleep` in the VM."""
    found = await run_as_root(container.box, "pgrep", "-af", "^/bin/sleep [0-9]+$")
    return sorted(line.split()[-1] for line in found.stdout.splitlines())


async def test_a_command_has_its_containers_user_variables_limits_and_security_options(container):
    script = """
        id -u; pwd; cat /sys/fs/cgroup/pids.max; echo "$GREETING|$PIP_CERT|$SSL_CERT_FILE|$TEXT"
        awk '/^(CapBnd|NoNewPrivs|Seccomp):/ {print $2 + 0}' /proc/self/status
    """
    finished = await container.run(shell(script, env={"TEXT": "é \"$a\" 'b'"}))
    variables = f"hello from the image|own|{BUNDLE}|é \"$a\" 'b'"
    assert finished.stdout.splitlines() == ["1234", "/srv/app", "77", variables, "0", "1", "2"]


async def test_a_timeout_kills_the_commands_children_and_no_others(container):
    await container.run(shell("/bin/sleep 900 > /dev/null 2>&1 &"))
    # One leaves the session and its parent, and the rest have none of the command's variables.
    script = """
        (busybox setsid /bin/sleep 901 &)
        exec env -i /bin/sh -c 'echo begun; busybox setsid /bin/sleep 902 & /bin/sleep 903; :'
    """
    finished = await container.run(shell(script, timeout=5))
    assert (finished.timed_out, finished.stdout, finished.stderr) == (True, "begun\n", "")
    assert await sleepers(container) == ["900"]


async def test_a_command_that_is_cancelled_while_docker_starts_it_is_killed(container):
    before = await sleepers(container)
    running = asyncio.create_task(container.run(Command(["env", "-i", "/bin/sleep", "904"])))

    async def is_starting():
        return (await run_as_root(container.box, "ls", "/run/sandmesh-exec")).stdout

    await async_wait_until(is_starting, "Docker to be asked")
    running.cancel()
    await asyncio.wait([running])
    # By the end of a later command, the earlier one would have begun.
    await container.run(Command(["true"]))
    assert await sleepers(container) == before


async def test_dockers_errors_are_told_from_a_commands_own_words(container):
    missing = await container.run(Command(["absent"]))
    assert (missing.status, missing.stdout, '"absent"' in missing.stderr) == (127, "", True)
    words = "OCI runtime exec failed: no such file\r\n"
    own = await container.run(shell('printf %s "$WORDS"; exit 126', env={"WORDS": words}))
    assert (own.status, own.stdout, own.stderr) == (126, words, "")
    with pytest.raises(UnknownUserError, match="nobody"):
        await container.read("index.html", "nobody", 10)


async def test_input_may_be_left_unread_and_a_read_stops_at_its_limit(container):
    huge = shell("busybox truncate -s 1000G huge; echo done", stdin=bytes(4 << 20))
    finished = await container.run(huge)
    assert (finished.status, finished.stdout, finished.stderr) == (0, "done\n", "")
    assert await container.read("huge", None, 5) == bytes(5)
    left = await run_as_root(container.box, "sh", "-c", "pgrep -f ^cat; ls -d /tmp/.sandmesh-*")
    assert left.stdout == ""


async def test_a_stopped_container_is_an_error_and_not_a_failed_command(container):
    await container.stop()
    with pytest.raises(StateError, match="is not running"):
        await container.run(Command(["true"]))
