"""How a worker finds, builds and keeps the built-in templates other than `base`."""

import shutil
import sys
from dataclasses import replace

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.builds_pb2 import FetchLogRequest, RunBuildRequest
from sandmesh_guest.assets import BUILT_IN, Recipe, ensure_template
from sandmesh_worker.gc import collect
from sandmesh_worker.housekeeping import Housekeeping
from sandmesh_worker.reporter import Reporter
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY
from sandmesh_worker.storage.built_in_templates import BuiltInTemplates
from sandmesh_worker.templates import built_in_build
from sandmesh_worker.templates.builder import Builder
from tests.support.programs import ROOT
from tests.worker.fake_host import FakeHost


class FakeRecipe(Recipe):
    """Needs no network."""

    def _build(self, folder):
        (folder / self.disk_name).write_text(self.setup)


TOOLS = FakeRecipe("tools", (), "first", "user", "/", {}, needs_mib=0, disk_mib=64)


@pytest.fixture
async def host(tmp_path):
    running = FakeHost(tmp_path, cache=tmp_path / "cache")
    await running.start_worker()
    yield running
    await running.stop_worker()


def start_with(host, recipe):
    """Gives the worker one recipe, as a start-up does."""
    worker, record = host.worker, host.home / "built-in.json"
    worker.built_in = BuiltInTemplates(
        [recipe], host.settings.cache, worker.launcher.assets, worker.capacity.reserving, record
    )
    return worker.built_in


async def build(host, name):
    builder = Builder(host.settings, host.home, host.worker, host.registry)
    order = RunBuildRequest(build_id=new_id("bld"), built_in=True, spec={"name": name})
    order.deadline_time.FromSeconds(1 << 33)
    answer = await builder.RunBuild(order, None)
    log = await builder.FetchLog(FetchLogRequest(build_id=order.build_id), None)
    return answer, log.data.decode()


async def test_a_disk_is_copied_on_first_use_and_then_outlives_the_cache_and_a_prune(host):
    disk = ensure_template(host.settings.cache, TOOLS, print).digest
    (digest,), library = start_with(host, TOOLS).digests, host.worker.launcher.assets
    assert not library.has_file(disk)
    await host.worker.fetch_template(digest)

    shutil.rmtree(host.settings.cache)
    host.worker.built_in.forget_vanished()
    await collect(host.worker, host.registry, host.default, (), drop_caches=True)
    await host.replace_worker()
    assert start_with(host, TOOLS).digests == {digest}

    assert not start_with(host, replace(TOOLS, setup="the next release's")).available
    await host.collect()
    assert not host.worker.launcher.assets.has_file(disk)


async def test_a_disk_that_left_the_cache_before_its_first_use_is_unbuilt_again(host):
    ensure_template(host.settings.cache, TOOLS, print)
    idle = start_with(host, TOOLS)
    (digest,) = start_with(host, TOOLS).digests
    shutil.rmtree(host.settings.cache)
    idle.forget_vanished()
    assert not idle.available
    with pytest.raises(ServiceError) as caught:
        await host.worker.fetch_template(digest)
    assert (caught.value.reason, host.worker.built_in.available) == (Reason.UNAVAILABLE, {})


async def test_a_first_use_builds_the_disk_with_progress_and_boots_it(host, monkeypatch):
    program = (
        f"import sys; sys.path.append({str(ROOT)!r}); from {__name__} import BUILT_IN, TOOLS;"
        "BUILT_IN['tools'] = TOOLS; from sandmesh_guest.assets.__main__ import main; main()"
    )
    confinement = built_in_build._BUILDER[: built_in_build._BUILDER.index(sys.executable)]
    monkeypatch.setattr(built_in_build, "_BUILDER", (*confinement, sys.executable, "-c", program))
    built_in, booted = start_with(host, TOOLS), []

    async def fake_boot(boot_spec):
        booted.append((boot_spec.template, boot_spec.shape.disk_mib))

    monkeypatch.setattr(host.worker.images, "boot_snapshot", fake_boot)

    answer, log = await build(host, "tools")

    assert {answer.template.digest} == built_in.digests, log
    assert "Building the tools template" in log
    assert booted == [(answer.template.digest, 64)]


async def test_a_cached_disk_is_reported_as_unbooted_until_its_build_has_run(host, monkeypatch):
    async def fake_boot(boot_spec, draft, device_bytes):
        for name in (DEVICES, MEMORY, DISK):
            (draft / name).write_text(name)

    monkeypatch.setattr(host.worker.images, "_boot_and_save", fake_boot)
    ensure_template(host.settings.cache, TOOLS, print)
    start_with(host, TOOLS)
    host.driver.hardware_isolation = False
    parts = host.settings, host.worker, host.registry
    parts += (Builder(host.settings, host.home, host.worker, host.registry),)
    reporter = Reporter(*parts, Housekeeping(*parts, host.default), host.default, "wrk", "")
    assert reporter._report().unbooted_templates == ["tools"]

    answer, log = await build(host, "tools")

    assert answer.template.digest, log
    assert reporter._report().unbooted_templates == []


async def test_a_worker_that_cannot_build_says_why_and_what_to_do(host):
    host.settings.cache.write_text("not a folder")
    start_with(host, BUILT_IN["docker"])
    answer, _ = await build(host, "docker")
    for words in ("Not a directory", "scripts/setup --templates"):
        assert words in answer.failure.message
