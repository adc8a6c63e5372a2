"""Where Firecracker comes from."""

import hashlib
import io
import os
import shutil
import tarfile
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings
from sandmesh_worker.drivers import host as this_host
from sandmesh_worker.drivers.firecracker.release import PINNED, Release, find_programs
from tests.drivers.programs import fake_program, write_fake_pair

SUFFIX = f"v{PINNED.version}-x86_64"


@pytest.fixture
def archive(tmp_path):
    path = tmp_path / f"served/v{PINNED.version}/firecracker-{SUFFIX}.tgz"
    path.parent.mkdir(parents=True)
    with tarfile.open(path, "w:gz") as members:
        for name in ("firecracker", "jailer", "../../other"):
            content = fake_program(name, PINNED.version, tmp_path / "starts")
            member = tarfile.TarInfo(f"release-{SUFFIX}/{name}-{SUFFIX}")
            member.size = len(content)
            members.addfile(member, io.BytesIO(content))
    return path


@pytest.fixture
def release(archive) -> Release:
    return replace(PINNED, sha256=hashlib.sha256(archive.read_bytes()).hexdigest())


@pytest.fixture
def settings(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(this_host, "_SYSTEM_PATH", str(tmp_path / "bin"))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        url = f"http://127.0.0.1:{server.server_port}/"
        yield Settings(cache=tmp_path / "cache", firecracker_releases=url)
        server.shutdown()
        thread.join()


def test_the_release_is_downloaded_once(settings, archive, release):
    programs = find_programs(settings, release)
    assert programs.version == PINNED.version
    assert {path for path in settings.cache.rglob("*") if path.is_file()} == {
        programs.firecracker,
        programs.jailer,
        programs.jailer.with_name("SHA256SUMS"),
    }
    archive.unlink()
    assert find_programs(settings, release) == programs


def test_a_workers_own_copy_needs_no_cache_and_replaces_that_of_an_older_release(
    settings, archive, release, tmp_path
):
    (older := tmp_path / "own/1.12.0").mkdir(parents=True)
    programs = find_programs(settings, release, own_copies=older.parent)
    archive.unlink()
    shutil.rmtree(settings.cache)
    assert find_programs(settings, release, own_copies=older.parent) == programs
    assert not older.exists()


def test_an_archive_with_another_digest_is_not_kept(settings, archive):
    with pytest.raises(StartupError, match="does not have the pinned SHA-256"):
        find_programs(settings)
    assert not settings.cache.exists()


def test_a_failed_download_says_what_to_do(settings):
    with pytest.raises(StartupError, match=r"cannot download .*404.*set SANDMESH_FIRECRACKER"):
        find_programs(settings)


def test_a_setting_comes_before_path_and_may_name_an_older_version(settings, tmp_path):
    write_fake_pair(tmp_path / "bin", "1.99.0")
    settings.firecracker = write_fake_pair(tmp_path, "1.15.1", "-v1.15.1-x86_64")
    assert find_programs(settings).jailer == tmp_path / "jailer-v1.15.1-x86_64"


@pytest.mark.parametrize(("version", "fault"), [("1.11.0", "too old"), ("1.16.1", "hangs vsock")])
def test_an_unfit_version_is_passed_over_unless_named(settings, release, tmp_path, version, fault):
    installed = write_fake_pair(tmp_path / "bin", version)
    assert find_programs(settings, release).firecracker.is_relative_to(settings.cache)
    settings.firecracker = installed
    with pytest.raises(StartupError, match=fault):
        find_programs(settings, release)


def test_a_jailer_of_another_version_is_refused(settings, tmp_path):
    write_fake_pair(tmp_path / "bin", "1.12.1")
    settings.firecracker = write_fake_pair(tmp_path, "1.15.1")
    os.unlink(tmp_path / "jailer")
    with pytest.raises(StartupError, match="needs its own jailer"):
        find_programs(settings)


@pytest.mark.parametrize(
    ("version", "taken"),
    [("1.15.1", False), (f"{PINNED.version}-dev", False), (PINNED.version, True), ("1.99.0", True)],
)
def test_path_is_used_only_if_it_is_as_new_as_the_release(
    settings, release, tmp_path, version, taken
):
    installed = write_fake_pair(tmp_path / "bin", version)
    assert (find_programs(settings, release).firecracker == installed) == taken


def test_a_damaged_download_is_downloaded_again(settings, release):
    program = find_programs(settings, release).firecracker
    whole = program.read_bytes()
    program.write_bytes(whole + b"#")
    assert find_programs(settings, release).firecracker.read_bytes() == whole


@pytest.mark.parametrize("content", [b"", b"\x7fELF cut short", b"#!/bin/sh\nkill -SEGV $$"])
def test_a_damaged_binary_gets_one_line_that_names_it(settings, tmp_path, content):
    settings.firecracker = write_fake_pair(tmp_path, "1.15.1")
    settings.firecracker.write_bytes(content)
    with pytest.raises(StartupError, match=rf"^.*{settings.firecracker} .*; reinstall it$"):
        find_programs(settings)
