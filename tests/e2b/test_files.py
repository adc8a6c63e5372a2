"""Files as E2B's daemon treats them. The real gateway, file service and agent, with no VM."""

import asyncio
import base64
import os
import tempfile
from pathlib import Path

import pytest

from sandmesh_gateway.methods import Plane
from sandmesh_guest import records
from tests.e2b.wire import send, signed_url
from tests.files.test_hostile_guest import entry, reply

NOBODY = 65534


def call(box, method, **body):
    """As a user who may not even enter the test's folder."""
    user = "Basic " + base64.b64encode(b"nobody:").decode()
    headers = {"content-type": "application/json", "authorization": user}
    body = {name: str(value) if isinstance(value, Path) else value for name, value in body.items()}
    return box.send("POST", f"/filesystem.Filesystem/{method}", body, headers)[1]


def write(box, path, data=b"new", headers=()):
    return box.send("POST", f"/files?path={path}&username=nobody", data, headers)


def read(box, path):
    return box.send("GET", f"/files?path={path}&username=nobody")


def download(box, path, **headers):
    headers = box.headers | {name.replace("_", "-"): value for name, value in headers.items()}
    url = f"/files?path={path}"
    with box.api.open("GET", url, None, None, plane=Plane.DATA, headers=headers) as response:
        return response.status, response.read(), response.headers


def test_the_user_owns_what_a_call_makes_and_needs_no_permission(box, there):
    (old := there / "old").write_text("old")
    old.chmod(0o4500)
    assert read(box, old) == (200, b"old")

    assert [write(box, path)[0] for path in (old, there / "a/b/file")] == [200, 200]
    assert call(box, "MakeDir", path=there / "c/d")["entry"]["owner"] == "nobody"
    call(box, "Move", source=there / "a/b/file", destination=there / "e/file")

    made = [each["path"] for each in call(box, "ListDir", path=there, depth=9)["entries"]]
    assert made == [f"{there}/{name}" for name in ("a", "a/b", "c", "c/d", "e", "e/file", "old")]
    assert {os.stat(path).st_uid for path in made} == {NOBODY}
    assert (old.read_text(), old.stat().st_mode & 0o7777, there.stat().st_uid) == ("new", 0o500, 0)
    assert call(box, "Remove", path=there) == {}
    assert not there.exists()


@pytest.mark.parametrize(("target", "rest"), [("closed/secret", ""), ("closed", "/secret")])
def test_roots_permissions_end_at_a_link_that_another_could_have_placed(box, there, target, rest):
    there.chmod(0o755)
    (there / "closed").mkdir(0o700)
    (secret := there / "closed/secret").write_text("old")
    (there / "outer/inner").mkdir(parents=True)
    (link := there / "outer/inner/link").symlink_to(f"../../{target}")
    (there / "first").symlink_to(link)

    for folder, mode, uid in [
        (link.parent, 0o755, NOBODY),
        (link.parent, 0o1777, 0),
        (there / "outer", 0o775, 0),
    ]:
        folder.chmod(mode)
        os.chown(folder, uid, 0)
        for path in (f"{link}{rest}", f"{there}/first{rest}"):
            assert (read(box, path)[0], write(box, path)[0]) == (403, 403)
        assert write(box, f"{link}/new/file")[0] == 403
        folder.chmod(0o755)
        os.chown(folder, 0, 0)
    assert (secret.read_text(), os.listdir(secret.parent)) == ("old", ["secret"])

    assert write(box, f"{there}/first{rest}")[0] == 200
    assert read(box, f"{link}{rest}") == (200, secret.read_bytes()) == (200, b"new")


def test_no_entry_is_changed_as_root_through_a_users_link(box, there):
    there.chmod(0o755)
    (closed := there / "closed").mkdir(0o700)
    (closed / "secret").touch()
    (home := there / "home").mkdir()
    (home / "mine").touch()
    (out := home / "out").symlink_to(closed)
    (home / "own").symlink_to(".")
    os.chown(home, NOBODY, NOBODY)

    for answer in [
        call(box, "Move", source=out / "secret", destination=home / "taken"),
        call(box, "Move", source=home / "mine", destination=out / "planted"),
        call(box, "Move", source=home / "mine", destination=out / "new/planted"),
        call(box, "Remove", path=out / "secret"),
        call(box, "MakeDir", path=out / "new/deep"),
    ]:
        assert answer.get("code") == "permission_denied", answer
    assert os.listdir(closed) == ["secret"]

    # The user's own permissions go through it, and the link itself is an entry like any other.
    assert "entry" in call(box, "Move", source=home / "own/mine", destination=home / "own/a/b")
    assert "entry" in call(box, "Move", source=out, destination=closed / "link")
    assert call(box, "Remove", path=closed / "link") == {}
    assert os.listdir(closed) == ["secret"]


def test_a_change_goes_through_roots_link_and_its_errors_name_the_given_path(box, there):
    (there / "closed/full/inner").mkdir(0o700, parents=True)
    (link := there / "link").symlink_to("closed")

    assert "entry" in call(box, "MakeDir", path=link / "a")
    assert "entry" in call(box, "Move", source=link / "a", destination=link / "b")
    refused = call(box, "Move", source=link / "b", destination=link / "full")
    assert f"'{link}/b' to '{link}/full'" in refused["message"]
    assert call(box, "Move", source=link / "a", destination=link / "c/d")["code"] == "not_found"
    assert call(box, "Remove", path=link / "b") == call(box, "Remove", path=link / "x/y") == {}
    assert os.listdir(link) == ["full"]


def test_a_move_to_another_filesystem_has_only_the_users_permissions(box, there):
    there.chmod(0o777)
    (source := there / "file").write_text("old")
    source.chmod(0o600)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as other:
        os.chown(other, NOBODY, NOBODY)
        move = {"source": source, "destination": (destination := Path(other, "new/file"))}

        assert call(box, "Move", **move)["code"] == "permission_denied"
        os.chown(source, NOBODY, NOBODY)
        assert "entry" in call(box, "Move", **move)
        assert (destination.read_text(), source.exists()) == ("old", False)


def test_a_files_mode_does_not_bind_its_user(box, there):
    (file := there / "file").write_text("old")
    file.chmod(0)
    os.chown(file, NOBODY, NOBODY)

    assert (read(box, file), write(box, file)[0]) == ((200, b"old"), 200)


def test_a_signed_url_without_a_path_has_only_its_users_permissions(rig, box, there):
    def upload(path):
        form = f'--b\r\nContent-Disposition: form-data; name="file"; filename="{there}/a"\r\n\r\n'
        other = '--b\r\nContent-Disposition: form-data; name="submit"\r\n\r\nSend\r\n'
        url = signed_url(box.token, path, "write") + "&username=nobody"
        headers = {"content-type": "multipart/form-data; boundary=b"}
        body = f"{other}{form}new\r\n--b--\r\n".encode()
        return send(rig.api, Plane.DATA, "POST", url, body, headers)[0]

    assert (upload(""), upload(f"{there}/b")) == (403, 200)
    assert os.listdir(there) == ["b"]


def test_a_link_is_described_by_where_it_finally_leads(box, there):
    (there / "real").mkdir()
    os.chmod(there / "real", 0o1750)
    for name, target in [("near", "real"), ("far", "real/../near"), ("loop", "loop")]:
        (there / name).symlink_to(target)

    found = [
        (each["type"], each["mode"], each["permissions"], each.get("symlinkTarget"))
        for each in call(box, "ListDir", path=there)["entries"]
    ]

    resolved = ("FILE_TYPE_DIRECTORY", 0o750, "Lrwxrwxrwx", f"{there}/real")
    loop = ("FILE_TYPE_SYMLINK", 0, "Lrwxrwxrwx", f"{there}/loop")
    assert found == [resolved, loop, resolved, ("FILE_TYPE_DIRECTORY", 0o750, "dtrwxr-x---", None)]
    assert "too many levels" in read(box, there / "loop")[1]["message"]


def test_errors_have_the_codes_and_words_that_clients_match(box, there):
    (file := there / "file").touch()
    expired = signed_url(box.token, str(file)) + "&signature_expiration=1"
    for answer, code, saying in [
        (call(box, "MakeDir", path=file), "invalid_argument", "already exists"),
        (call(box, "MakeDir", path=there), "already_exists", "already exists"),
        (call(box, "MakeDir", path=file / "a"), "invalid_argument", "not a directory"),
        (call(box, "ListDir", path=file), "invalid_argument", "not a directory"),
        (call(box, "Stat", path="~root/a"), "invalid_argument", "own home"),
        (write(box, file / "a")[1], 400, f"'{file}/a': not a directory"),
        (write(box, there)[1], 400, "is a directory"),
        (read(box, there)[1], 400, "is a directory"),
        (read(box, there / "a/b")[1], 404, f"{there}/a/b"),
        (box.send("GET", f"/files?path={file}&username=absent")[1], 401, "invalid username"),
        (send(box.api, Plane.DATA, "GET", expired, None, {})[1], 401, "is already expired"),
    ]:
        assert (answer["code"], saying in answer["message"]) == (code, True), answer


def test_metadata_is_kept_in_extended_attributes_and_replaced_by_each_write(box, there):
    file = there / "file"
    assert write(box, file, headers={"X-Metadata-Kind": "a b"})[1][0]["metadata"] == {"kind": "a b"}
    assert os.getxattr(file, "user.e2b.kind") == b"a b"
    for name, value in [("user.e2b.own", "é".encode()), ("user.e2b.raw", b"\xff"), ("user.x", b"")]:
        os.setxattr(file, name, value)
    [listed] = call(box, "ListDir", path=there)["entries"]
    assert listed["metadata"] == {"kind": "a b", "own": "é"}

    for name, value in [("a", "x" * 4096), ("a" * 247, "x"), ("a", "é")]:
        assert write(box, file, b"refused", {f"x-metadata-{name}": value})[0] == 400
    assert file.read_text() == "new"
    write(box, file)
    assert call(box, "Stat", path=file)["entry"]["metadata"] == {}


def test_a_poll_has_every_change_that_came_before_it(box, there):
    watcher = call(box, "CreateWatcher", path=there, includeEntry=True)

    def poll():
        events = call(box, "GetWatcherEvents", **watcher)["events"]
        return [(each["type"].removeprefix("EVENT_TYPE_"), "entry" in each) for each in events]

    for _ in range(3):
        write(box, there / "a")
        assert poll() == [("CREATE", True), ("CHMOD", True), ("WRITE", True)]
        (there / "a").chmod(0o600)
        assert poll() == [("CHMOD", True)]
        (there / "a").unlink()
        assert poll() == [("REMOVE", False)]
    call(box, "RemoveWatcher", **watcher)


def test_an_older_agent_still_serves_and_what_it_cannot_do_is_said(rig, box, monkeypatch):
    class FakeOldAgent:
        """Knows none of the newer fields. Its watch would end at a message."""

        async def open_stream(self, request):
            stream, kind = asyncio.StreamReader(), request.file.WhichOneof("kind")
            written = reply(written={"entry": entry(etag="1")}, flushed=True)
            link = entry(b"/a/b", 0o120777, link_target=b"../c")
            found = link if request.file.stat.no_follow else entry(mode=0o40755)
            stream.feed_data(reply(ready=True) if kind == "write" else reply(entry=found))

            async def take(data):
                assert kind == "write"
                if data.endswith(records.encode(records.Kind.MESSAGE, b"")):
                    stream.feed_data(written)

            stream.write, stream.close = take, lambda: None
            stream.read = lambda read=stream.read: read(1 << 16)
            return stream

    monkeypatch.setattr(rig.sandbox, "guest", FakeOldAgent())
    assert call(box, "Stat", path="/a/b")["entry"]["symlinkTarget"] == "/c"
    watcher = call(box, "CreateWatcher", path="/a")
    assert call(box, "GetWatcherEvents", **watcher) == {"events": []}
    call(box, "RemoveWatcher", **watcher)
    assert write(box, "/a")[0] == 200
    assert "restart the sandbox" in write(box, "/a", headers={"x-metadata-a": "b"})[1]["message"]


def test_a_download_is_typed_by_its_name_and_may_be_partial_or_conditional(box, there):
    (page := there / "page.html").write_text("0123456789")

    status, body, headers = download(box, page, range="bytes=2-4")

    assert (status, body, headers["content-range"]) == (206, b"234", "bytes 2-4/10")
    assert headers["content-type"] == "text/html; charset=utf-8"
    assert headers["content-disposition"] == "inline; filename=page.html"
    assert headers["content-security-policy"].startswith("sandbox;")
    assert [download(box, page, range=f"bytes={start}-")[0] for start in (10, 11)] == [416, 416]
    assert download(box, page, if_modified_since=headers["last-modified"])[:2] == (304, b"")
    assert download(box, page, if_modified_since="Mon, 01 Jan 2001 00:00:00 GMT")[0] == 200
    (there / 'é\r\n"').touch()
    named = download(box, f"{there}/%C3%A9%0D%0A%22")[2]["content-disposition"]
    assert named == "inline; filename*=utf-8''%C3%A9%0D%0A%22"
