"""The launcher on a real stack, without a harness."""

import asyncio

import pytest

from sandmesh import SandmeshError
from sandmesh.providers.inspect_config import plan_for
from sandmesh.providers.launcher import HARNESS, SAMPLE, Launcher
from sandmesh.providers.services import Command
from sandmesh_checks.harness.waiting import async_wait_until

OURS = {HARNESS: "test"}
SERVER = {
    "command": "sh -c 'cat /proc/sys/kernel/random/uuid > boot; exec sleep 600'",
    "healthcheck": {"test": "test -s boot"},
}


@pytest.fixture(autouse=True)
def _leaves_nothing(stack, client, monkeypatch):
    monkeypatch.setenv("SANDMESH_URL", stack.url)
    monkeypatch.setenv("SANDMESH_API_KEY", stack.api_key)
    yield
    assert client.purge(labels=OURS) == []


def plan(service, **options):
    default = {"image": "base", "x-local": True, "network_mode": "none", **service}
    return plan_for({"services": {"default": default}, "x-sandmesh": options}, {})


def test_samples_are_forks_of_one_started_service_and_go_with_their_event_loop(client):
    async def sample(name):
        running = await Launcher.current("test").launch(plan(SERVER), "task", name)
        command = Command(["sh", "-c", f"echo {name} >> boot; cat boot"])
        return (await running.services["default"].run(command)).stdout.split()

    async def both():
        first, second = await asyncio.gather(sample("a"), sample("b"))
        assert (first, second) == ([first[0], "a"], [first[0], "b"])
        boxes = client.list(labels=OURS)
        states = {box.info.labels.get(SAMPLE): box.info.state for box in boxes}
        assert states == {None: "suspended", "a": "running", "b": "running"}
        assert all(box.info.lifecycle.expire_time for box in boxes)

    asyncio.run(both())


@pytest.mark.slow
async def test_a_parent_that_is_gone_is_started_again_once_for_all_samples(client):
    launcher = Launcher.current("test")

    async def drawn():
        running = await launcher.launch(plan(SERVER), "task", "a")
        return await running.services["default"].read("boot", None, 99)

    first = await drawn()
    assert len(client.purge(labels=OURS)) == 2
    second, third = await asyncio.gather(drawn(), drawn())
    assert first != second == third
    await launcher.close()


@pytest.mark.slow
async def test_a_launch_that_is_cancelled_or_fails_leaves_no_sandbox(client):
    launcher = Launcher.current("test")
    never = plan({"healthcheck": {"test": "false"}})
    for state in (None, "running"):
        launching = asyncio.create_task(launcher.launch(never, "task", "a"))

        async def exists(state=state):
            return client.list(labels=OURS, state=state)

        await async_wait_until(exists, "the sandbox")
        while launching.cancel():
            await asyncio.sleep(0.01)
        assert client.list(labels=OURS) == []
    broken = plan(SERVER | {"command": "sh -c 'echo no database >&2; exit 3'"})
    with pytest.raises(SandmeshError, match="the command of the service default failed\nno data"):
        await launcher.launch(broken, "task", "a")
    assert client.list(labels=OURS) == []
    await launcher.close()


@pytest.mark.slow
async def test_the_expiry_is_put_off_while_a_sandbox_is_in_use(client):
    launcher = Launcher.current("test")
    box = (await launcher.launch(plan({}, expiry_seconds=30), "task", "a")).lease.box
    first = box.info.lifecycle.expire_time

    async def is_later():
        return (await box.refresh()).lifecycle.expire_time > first

    await async_wait_until(is_later, "a renewal", interval=0.5)
    await launcher.close()


@pytest.mark.slow
async def test_output_streams_and_a_cancelled_command_is_killed():
    launcher, heard = Launcher.current("test"), asyncio.Queue()
    service = (await launcher.launch(plan({}), "task", "a")).services["default"]

    async def hear(*piece):
        heard.put_nowait(piece)

    running = asyncio.create_task(
        service.run(Command(["sh", "-c", "printf é >&2; sleep 600"], on_output=hear))
    )
    assert await heard.get() == ("é", "stderr")
    running.cancel()
    await asyncio.wait([running])
    (process,) = await service.box.processes()
    assert (await process.wait(60)).outcome == "signaled"
    await launcher.close()


@pytest.mark.slow
async def test_a_download_is_no_larger_than_the_sandboxs_disk(tmp_path):
    launcher = Launcher.current("test")
    service = (await launcher.launch(plan({}), "task", "a")).services["default"]
    assert not (await service.run(Command(["sh", "-c", "mkdir a && truncate -s 5G a/b"]))).status
    with pytest.raises(SandmeshError) as raised:
        await service.download("a", tmp_path / "a")
    assert raised.value.reason == "LIMIT_EXCEEDED"
    await launcher.close()
