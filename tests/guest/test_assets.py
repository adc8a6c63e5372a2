"""The cache of assets, and the errors of a host that cannot fill it."""

import hashlib
import lzma
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sandmesh_guest.assets import (
    AssetError,
    agent_disk,
    ensure_assets,
    find_assets,
    initramfs,
    make_read_only_disk,
    make_writable_disk,
    recipe_digest,
    tools,
)
from sandmesh_guest.assets.cache import PartSpec, ensure_part
from tests.drivers.machines import guest_assets

NOTE = PartSpec("note", "a note", 1, lambda folder: (folder / "note").write_text("hi"), 0)


@pytest.fixture
def cache(tmp_path):
    """A filled cache. Tests have no network, so whatever more is built in it is built offline."""
    (tmp_path / "guest").mkdir()
    for part in guest_assets().base.path.parent.parent.glob("[a-z]*"):
        (tmp_path / "guest" / part.name).symlink_to(part)
    return tmp_path


def test_a_part_is_built_once_however_many_ask(tmp_path):
    lines = []
    with ThreadPoolExecutor(4) as pool:
        parts = list(pool.map(lambda _: ensure_part(tmp_path, NOTE, lines.append), range(4)))
    assert lines.count("Building a note") == 1
    (asset,) = {part.asset("note") for part in parts}
    assert asset.digest == f"sha256:{hashlib.sha256(b'hi').hexdigest()}"
    assert asset.path.stat().st_mode & 0o777 == 0o444
    asset.path.unlink()
    assert ensure_part(tmp_path, NOTE, print).asset("note").path.read_text() == "hi"


def test_hard_links_do_not_multiply_a_disks_size(tmp_path):
    (tree := tmp_path / "tree").mkdir()
    (tree / "file").write_bytes(b"x" * (4 << 20))
    for number in range(200):
        (tree / str(number)).hardlink_to(tree / "file")
    make_read_only_disk(tmp_path / "disk", tree, label="links")
    assert (tmp_path / "disk").stat().st_size < 32 << 20


def test_a_failed_build_leaves_nothing(tmp_path):
    def build(folder):
        NOTE.build(folder)
        tools.bootstrap(folder / "tree", ["--no-such-option"])

    with pytest.raises(AssetError, match="mmdebstrap failed"):
        ensure_part(tmp_path, replace(NOTE, build=build), print)
    assert [path.name for path in tmp_path.iterdir()] == [".note.lock"]


def test_a_change_to_the_agent_rebuilds_only_its_disk(cache, monkeypatch):
    recipe = recipe_digest()
    assert (find_assets(cache) is not None, recipe_digest()) == (True, recipe)
    (cache / "extra.py").write_text("")
    files = {**agent_disk.sources(), "sandmesh_guest/extra.py": cache / "extra.py"}
    monkeypatch.setattr(agent_disk, "sources", lambda: files)
    assert find_assets(cache) is None
    assert recipe_digest() != recipe
    lines = []
    assets = ensure_assets(cache, progress=lines.append)
    assert [line for line in lines if "Building" in line] == ["Building the agent's disk"]
    assert assets.agent_disk.digest != guest_assets().agent_disk.digest


def test_another_kernel_can_be_chosen(cache):
    kernel = cache / "kernel"
    with pytest.raises(AssetError, match="cannot read the kernel"):
        ensure_assets(cache, kernel=kernel, progress=print)
    kernel.write_text("text")
    with pytest.raises(AssetError, match="is not a kernel"):
        ensure_assets(cache, kernel=kernel, progress=print)
    kernel.write_bytes(lzma.compress(b"\x7fELF mine"))
    chosen = ensure_assets(cache, kernel=kernel, progress=print).kernel
    assert chosen.path.read_bytes() == b"\x7fELF mine"
    assert recipe_digest(kernel=kernel) != recipe_digest()


def test_what_the_host_lacks_is_named(tmp_path, monkeypatch):
    with pytest.raises(AssetError, match="free some space"):
        ensure_part(tmp_path, replace(NOTE, needs_mib=1 << 40), print)
    assert "network" in tools.explain_failure("mmdebstrap", "I: x\nE: Failed to fetch y\nE: z")
    monkeypatch.setattr(tools.shutil, "which", lambda *_, **__: None)
    with pytest.raises(AssetError, match="apt-get install e2fsprogs"):
        make_writable_disk(tmp_path / "disk", 64)
    assert not (tmp_path / "disk").exists()
    monkeypatch.setattr(tools.platform, "machine", lambda: "riscv64")
    with pytest.raises(AssetError, match="riscv64"):
        ensure_assets(tmp_path, progress=print)


@pytest.mark.parametrize("size_mib", [64, 65536])
def test_a_writable_disk_is_sound_and_nearly_empty(tmp_path, size_mib):
    make_writable_disk(disk := tmp_path / "disk", size_mib)
    assert disk.stat().st_size == size_mib << 20
    assert disk.stat().st_blocks * 512 < 1 << 20
    subprocess.run(["/sbin/e2fsck", "-fn", disk], check=True, capture_output=True)


def test_an_initramfs_is_whole_pages_so_that_it_overwrites_no_acpi_table():
    sizes = [len(initramfs.pack([("file", 0o100644, bytes(size))])) for size in (0, 3000, 4000)]
    assert sizes == [4096, 4096, 8192]
