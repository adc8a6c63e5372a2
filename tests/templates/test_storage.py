"""Stacked disks, their digests, and the cache's bounds."""

import subprocess
from types import SimpleNamespace

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.builds_pb2 import RunBuildRequest
from sandmesh_worker.storage import layers, sparse
from sandmesh_worker.storage.assets import AssetLibrary, Template
from sandmesh_worker.templates.build_env import BuildEnv, InUse
from sandmesh_worker.templates.cache import Cache, Entry, key_of, surplus

MIB = 1 << 20


def test_stacked_disks_become_partitions_that_hold_each_unchanged(tmp_path):
    contents = [b"a" * (MIB + 4096), b"b" * MIB, bytes(MIB) + b"c" * MIB]
    for index, content in enumerate(contents):
        (tmp_path / str(index)).write_bytes(content)
    layers.stack(tmp_path / "0", (), tmp_path / "1", tmp_path / "two")
    sizes = layers.sizes_with(tmp_path / "0", (), tmp_path / "1")
    layers.stack(tmp_path / "two", sizes, tmp_path / "2", tmp_path / "three")

    command = ["partx", "--raw", "--noheadings", "--output=START,SECTORS", tmp_path / "three"]
    table = subprocess.check_output(command, text=True).splitlines()
    disk = (tmp_path / "three").read_bytes()
    places = [[int(number) * 512 for number in line.split()] for line in table]
    assert [disk[start : start + size].rstrip(b"\0") for start, size in places] == contents
    layers.stack_all([tmp_path / name for name in "012"], tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == disk


async def test_a_changed_disk_is_refused_until_it_is_built_again(tmp_path):
    def add(library):
        (source := tmp_path / "source").unlink(missing_ok=True)
        source.write_bytes(b"filesystem")
        disk = library.add_file(source, f"sha256:{sparse.content_digest(source)}")
        return library.add_template(Template(disk=disk, user="", cwd="", env={}, built=True))

    digest = add(AssetLibrary(tmp_path / "assets"))
    await AssetLibrary(tmp_path / "assets").verify(digest)
    (tmp_path / "source").write_bytes(b"filesystEm")
    library = AssetLibrary(tmp_path / "assets")
    with pytest.raises(ServiceError) as refused:
        await library.verify(digest)
    assert refused.value.reason is Reason.TEMPLATE_CORRUPT
    add(library)
    await AssetLibrary(tmp_path / "assets").verify(digest)


def test_the_cache_gives_up_the_oldest_and_what_no_longer_fits():
    entries = [(Entry(id=str(used), key="", size_bytes=10), used) for used in (1, 4, 2, 3)]
    assert [entry.id for entry in surplus(entries, 25, 0)] == ["2", "1"]
    assert [entry.id for entry in surplus(entries, 100, 1.5)] == ["1"]


async def test_entries_outlive_a_restart_belong_to_a_project_and_stay_while_in_use(tmp_path):
    entry = Entry(id="stp_1", key=key_of("ours", "step"), size_bytes=1)
    (tmp_path / "disk").write_text("saved")
    await Cache(tmp_path / "cache").put(entry, tmp_path / "disk")
    (tmp_path / "cache/stp_unfinished").mkdir()

    cache = Cache(tmp_path / "cache")
    assert [path.name for path in (tmp_path / "cache").iterdir()] == ["stp_1"]
    assert cache.disk(cache.find(entry.key)).read_text() == "saved"
    assert cache.find(key_of("theirs", "step")) is None
    assert cache.retire({"stp_1"}, 0, 0) == []
    assert len(cache.retire((), 0, 0)) == 1
    assert cache.find(entry.key) is None


async def test_two_projects_never_build_one_digest_and_so_share_no_boot_snapshot(tmp_path):
    worker = SimpleNamespace(launcher=SimpleNamespace(assets=AssetLibrary(tmp_path)))
    base = Template(disk="sha256:0", user="user", cwd="/", env={})

    async def digest_for(project_id):
        request = RunBuildRequest(project_id=project_id)
        build = BuildEnv(None, worker, None, request, tmp_path, None, InUse())
        return (await build.keep(base)).root

    assert await digest_for("ours") == await digest_for("ours") != await digest_for("theirs")
