"""What the launcher asks of a deployment, which is a fake here so that nothing has to boot."""

import asyncio
from unittest.mock import AsyncMock, Mock

import pytest

from sandmesh import NotFoundError
from sandmesh.providers import launcher
from sandmesh.providers.containers import Container
from sandmesh.providers.inspect_config import SandmeshConfig, plan_for
from tests.providers.files import write_files


@pytest.fixture
def fake_client(monkeypatch):
    client = AsyncMock(sandbox=Mock(return_value=AsyncMock()))
    client.templates.get.side_effect = NotFoundError("no such template")
    monkeypatch.setattr(launcher, "AsyncClient", lambda: client)
    return client


async def test_tasks_in_different_folders_share_the_build_of_equal_content(fake_client, tmp_path):
    run, plans = launcher.Launcher.current("test"), []
    for name, text in {"a": "FROM one", "b": "FROM one", "c": "FROM two"}.items():
        folder = write_files(tmp_path / name, {"Dockerfile": text})
        plans.append(plan_for(SandmeshConfig(file=f"{folder}/Dockerfile"), {}))
    await asyncio.gather(*map(run.prepare, plans))
    await run.close()
    names = [call.args[0] for call in fake_client.templates.build.await_args_list]
    assert len(names) == len(set(names)) == 2


async def test_a_sample_that_ends_unreleased_is_suspended_and_can_be_kept(fake_client):
    fake_client.templates.get.side_effect = None
    template = fake_client.templates.get.return_value
    template.health_check, template.entrypoint, template.cwd = None, (), "/"
    run, suspended = launcher.Launcher.current("test"), asyncio.Event()
    fake_client.create.return_value.suspend.side_effect = suspended.set

    async def sample():
        running = await run.launch(plan_for(SandmeshConfig(), {}), "task", "a")
        running.lease.suspend_after(asyncio.current_task())
        await asyncio.sleep(0)
        assert not suspended.is_set()

    await asyncio.create_task(sample())
    await suspended.wait()
    assert len(await run.close(keep=True)) == 1
    fake_client.sandbox().update.assert_awaited_once_with(ttl=None, idle_action="suspend")
    fake_client.sandbox().delete.assert_not_awaited()


async def test_a_containers_file_that_has_become_a_link_is_not_downloaded(tmp_path):
    box = AsyncMock()
    box.run.return_value = Mock(outcome="exited", exit_code=0, stderr=b"", text="")
    box.files.stat.return_value.link_target = "/etc/shadow"
    with pytest.raises(OSError, match="symbolic links"):
        await Container(box, "/", "id").download("answer", tmp_path / "answer")
    box.files.download.assert_not_awaited()
