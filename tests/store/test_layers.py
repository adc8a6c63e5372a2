"""A template that is built on another costs what it adds, on a worker and in the bucket."""

import os
import random
import shutil

import pytest

from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.templates.build_env import BuildEnv, InUse
from tests.store.hosts import moved

MIB = 1 << 20
BASE = random.Random(1).randbytes(16 * MIB + 4096)


@pytest.fixture
async def builder(new_host):
    host = await new_host()
    (folder := host.home / "build").mkdir()
    build = BuildEnv(None, host.worker, None, RunBuildRequest(), folder, None, InUse())
    (disk := build.new_path()).write_bytes(BASE)
    host.base = await build.keep(Template(disk="", user="", cwd="", env={}), disk)

    async def build_on(state, text):
        (top := build.new_path()).write_bytes(text.ljust(4096))
        built = await build.stack(state, top)
        await host.worker.archive.publish_template(new_id("bld"), built.root)
        return built

    host.build_on = build_on
    return host


def disk_of(host, state):
    return host.worker.launcher.assets.file(state.defaults.disk).read_bytes()


def free_bytes(host):
    os.sync()
    return shutil.disk_usage(host.home).free


async def test_a_template_stores_and_moves_only_its_own_layer(builder, new_host):
    one = await builder.build_on(builder.base, b"one")
    await (other := await new_host()).worker.archive.fetch_template(one.root)
    free = free_bytes(builder)
    two, uploaded = await moved("up", builder.build_on(one, b"two"))
    _, downloaded = await moved("down", other.worker.archive.fetch_template(two.root))
    assert max(uploaded, downloaded, free - free_bytes(builder)) < MIB
    assert disk_of(other, two) == disk_of(builder, two)
    assert [each in disk_of(other, two) for each in (BASE, b"one ", b"two ")] == [True] * 3


async def test_a_damaged_layer_is_downloaded_again(builder, new_host):
    one, other = await builder.build_on(builder.base, b"one"), await new_host()
    await other.worker.archive.fetch_template(one.root)
    other.worker.launcher.assets.file(builder.base.defaults.disk).write_bytes(b"rot")
    await other.replace_worker()
    two = await builder.build_on(builder.base, b"two")
    await other.worker.archive.fetch_template(two.root)
    assert disk_of(other, two) == disk_of(builder, two)
