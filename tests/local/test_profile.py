"""Under sudo, the profile belongs to the user who called, and root follows none of their links."""

import os
import pwd
import tempfile
from pathlib import Path

import pytest

from sandmesh.profile import Profile, load_profile
from sandmesh_common.errors import StartupError
from sandmesh_common.settings import load_settings
from sandmesh_local.stack.credentials import write_profile
from tests.local.commands import NOBODY

PROFILE = Profile("http://127.0.0.1:7070", "http://127.0.0.1:7071", "key")


@pytest.fixture
def homes(monkeypatch):
    """The homes of `user`, who ran sudo, and of `root`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        accounts = {}
        for uid, account in ((0, "root"), (NOBODY, "user")):
            (folder / account).mkdir(mode=0o700)
            os.chown(folder / account, uid, uid)
            accounts[uid] = pwd.struct_passwd((account, "", uid, uid, "", f"{name}/{account}", ""))
        monkeypatch.setattr(pwd, "getpwuid", accounts.__getitem__)
        monkeypatch.setenv("SUDO_UID", str(NOBODY))
        monkeypatch.delenv("SANDMESH_HOME", raising=False)
        yield folder
    assert (os.geteuid(), os.getegid()) == (0, 0)


def write():
    return write_profile(load_settings(file=False), PROFILE)


def test_the_profile_and_its_folders_belong_to_the_calling_user(homes):
    path = write()
    assert path == homes / "user/.config/sandmesh/profile.toml"
    assert {entry.stat().st_uid for entry in (homes / "user").rglob("*")} == {NOBODY}
    assert path.stat().st_mode & 0o777 == 0o600
    assert load_profile(path) == PROFILE
    assert load_profile(homes / "root/.config/sandmesh/profile.toml") == PROFILE


def test_a_link_to_a_folder_of_roots_is_not_followed(homes):
    (homes / "user/.config").symlink_to(homes / "root")
    with pytest.raises(StartupError, match="Permission denied"):
        write()
    assert list((homes / "root").iterdir()) == []


def test_in_a_chosen_home_the_user_can_reach_the_profile_and_a_link_is_replaced(homes, monkeypatch):
    home, target = homes / "stack", homes / "root/precious"
    home.mkdir(mode=0o700)
    target.write_text("untouched")
    (home / "profile.toml").symlink_to(target)
    monkeypatch.setenv("SANDMESH_HOME", str(home))
    path = write()
    assert (path.lstat().st_uid, path.lstat().st_mode & 0o777) == (NOBODY, 0o600)
    assert home.stat().st_mode & 0o777 == 0o711
    assert (target.read_text(), target.stat().st_uid) == ("untouched", 0)
