"""Whatever a guest sends, the worker stays bounded and the client writes only in its target."""

import asyncio
import contextlib
import os
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh import SandmeshError, _limits
from sandmesh._archives import Unpacker
from sandmesh_guest import records
from sandmesh_guest.records import Kind
from sandmesh_guest.v1.file_operations_pb2 import FileReply
from tests.files.test_directories import archive_of
from tests.files.trees import describe, refusal

LINK, HARD_LINK, DIRECTORY = tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE


class FakeGuest:
    """Answers each kind of operation with the bytes that it was given."""

    def __init__(self, **answers):
        self._answers = answers

    async def open_stream(self, request):
        stream = asyncio.StreamReader()
        stream.feed_data(self._answers[request.file.WhichOneof("kind")])
        stream.feed_eof()
        stream.readable, stream.close = True, lambda: None
        stream.read = lambda read=stream.read: read(1 << 16)
        return stream


def reply(**body) -> bytes:
    return records.encode(Kind.MESSAGE, FileReply(**body).SerializeToString())


def entry(path=b"/a", mode=0o100644, **fields):
    return {"path": path, "mode": mode, **fields}


def content(data: bytes, **reading) -> bytes:
    start = reply(reading={"entry": entry()} | reading)
    return start + records.encode(Kind.DATA, data) + reply(done=True)


def whole(archive: bytes) -> bytes:
    """Without the padding that `tarfile` adds."""
    size = len(archive.rstrip(b"\0"))
    return archive[: size + -size % 512 + 1024]


@pytest.fixture
def outside(tmp_path):
    """It holds `target`, and nothing else in it may change."""
    (tmp_path / "victim").write_text("safe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "target").mkdir()

    def rest():
        return {k: v for k, v in describe(tmp_path).items() if not k.startswith("target")}

    before = rest()
    yield tmp_path
    assert rest() == before


ESCAPES = {
    "dots": lambda out: [("../victim", b"x")],
    "dots further in": lambda out: [("a", DIRECTORY, ""), ("a/../../victim", b"x")],
    "absolute": lambda out: [(f"{out}/victim", b"x")],
    "long absolute": lambda out: [(f"{out}/{'n' * 200}", b"x")],
    "through a link": lambda out: [("link", LINK, out), ("link/victim", b"x")],
    "directory through a link": lambda out: [("link", LINK, ".."), ("link/new", DIRECTORY, "")],
    "hard link out": lambda out: [("hard", HARD_LINK, "../victim")],
    "hard link through a link": lambda out: [("l", LINK, out), ("hard", HARD_LINK, "l/victim")],
    "hard link to a link": lambda out: [("l", LINK, "../victim"), ("hard", HARD_LINK, "l")],
    "the target as a link": lambda out: [(".", LINK, out)],
    "huge header": lambda out: [("n" * 100_000, b"x")],
    "unknown type": lambda out: [("sparse", tarfile.GNUTYPE_SPARSE, "")],
}


@pytest.mark.parametrize("name", ESCAPES)
def test_an_archive_that_leads_out_is_refused(rig, files, outside, monkeypatch, name):
    archive = whole(archive_of(*ESCAPES[name](outside)))
    guest = FakeGuest(stat=reply(entry=entry(mode=0o40755)), pack=content(archive))
    monkeypatch.setattr(rig.sandbox, "guest", guest)
    assert refusal(files.download, "/a", outside / "target") == "UNSAFE_CONTENT"


def test_a_link_is_replaced_and_never_written_through(outside):
    unpacker = Unpacker(outside / "target", None)
    links = [("file", LINK, "../victim"), ("dir", LINK, "../folder")]
    unpacker.feed(archive_of(*links, ("file", b"x"), ("dir", DIRECTORY, ""), ("dir/new", b"y")))
    unpacker.finish()
    assert sorted(describe(outside / "target")) == ["dir", "dir/new", "file"]


@pytest.mark.parametrize("member", [(b"",), (LINK, "a"), (DIRECTORY, "")], ids=str)
def test_max_bytes_also_bounds_members_that_have_no_content(tmp_path, monkeypatch, member):
    monkeypatch.setattr(_limits, "UNCOUNTED_MEMBERS", 10)
    archive = archive_of(*((str(number), *member) for number in range(100)))
    with contextlib.closing(Unpacker(tmp_path, 5 * 512)) as unpacker:
        assert refusal(unpacker.feed, archive) == "LIMIT_EXCEEDED"
    assert len(os.listdir(tmp_path)) == 15


@pytest.mark.parametrize("kind", [DIRECTORY, tarfile.FIFOTYPE], ids=str)
def test_the_names_that_a_download_remembers_are_bounded(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(_limits, "MAX_REMEMBERED_NAME_BYTES", 1000)
    archive = archive_of(*((f"{number:0200}", kind, "") for number in range(6)))
    with contextlib.closing(Unpacker(tmp_path, None)) as unpacker:
        assert refusal(unpacker.feed, archive) == "UNSAFE_CONTENT"


def test_a_single_file_takes_neither_its_name_nor_set_user_id_from_the_guest(
    rig, files, outside, monkeypatch
):
    claimed = entry(os.fsencode(outside / "victim"), 0o106755)
    guest = FakeGuest(stat=reply(entry=claimed), read=content(b"x", entry=claimed))
    monkeypatch.setattr(rig.sandbox, "guest", guest)
    (copy := outside / "target/copy").symlink_to("../victim")
    files.download("/a", copy)
    assert (copy.read_text(), copy.lstat().st_mode) == ("x", 0o100755)


def test_no_order_of_members_writes_outside(outside):
    names = st.lists(st.sampled_from(["a", "b", ".", "..", "", "victim"]), min_size=1, max_size=3)
    paths = names.map("/".join)
    kinds = st.sampled_from([LINK, HARD_LINK, DIRECTORY, tarfile.FIFOTYPE])
    members = st.tuples(paths, st.just(b"x")) | st.tuples(paths, kinds, paths)
    # Deep enough that even a failure of this test would stay in its folder.
    (target := outside / "target/1/2/3/4/5/6/7/8/9").mkdir(parents=True)

    @given(
        st.lists(members.filter(lambda m: not any(str(p).startswith("/") for p in m)), max_size=3)
    )
    def unpack(members):
        unpacker = Unpacker(target, None)
        with contextlib.closing(unpacker), contextlib.suppress(SandmeshError, OSError):
            unpacker.feed(archive_of(*members))
            unpacker.finish()
        assert len([name for name in describe(outside / "target") if "8/9/" not in name]) == 9

    unpack()


def listing(name, **fields):
    return reply(listing={"path": b"/a", "entries": [entry(name)], **fields})


NONSENSE = {
    "dots in a listing": ("list", listing(b"..")),
    "a path in a listing": ("list", listing(b"../../etc/passwd")),
    "an absolute name": ("list", listing(b"/etc/passwd")),
    "a page that never ends": ("list", listing(b"a", after=b"a")),
    "a relative path": ("stat", reply(entry=entry(b"../a"))),
    "a header in an etag": ("stat", reply(entry=entry(etag="a\r\nb: c"))),
    "a relative real path": ("stat", reply(entry=entry(real_path=b"a"))),
    "endless attributes": ("stat", reply(entry=entry(attributes={"a": "b" * 4096}))),
    "a huge record": ("stat", records.HEADER.pack(Kind.MESSAGE, 1 << 31)),
    "not a message": ("stat", records.encode(Kind.MESSAGE, b"\xff\xff")),
    "silence": ("stat", b""),
    "more than promised": ("read", content(b"123", size=2)),
    "less than promised": ("read", content(b"1", size=2)),
}


@pytest.mark.parametrize("name", NONSENSE)
def test_an_answer_that_makes_no_sense_is_an_error(rig, files, monkeypatch, name):
    kind, answer = NONSENSE[name]
    monkeypatch.setattr(rig.sandbox, "guest", FakeGuest(**{kind: answer}))
    assert refusal(getattr(files, kind), "/a") == "FILE_ERROR"


def test_a_listing_of_nothing_cannot_go_on_for_ever(rig, files, monkeypatch):
    class Endless(FakeGuest):
        async def open_stream(self, request):
            page = {"path": b"/a", "after": request.file.list.after + b"a"}
            self._answers["list"] = reply(listing=page)
            return await super().open_stream(request)

    monkeypatch.setattr(rig.sandbox, "guest", Endless())
    assert refusal(files.list, "/a") == "UNSAFE_CONTENT"
