"""`.dockerignore`, and what `COPY` chooses in a context."""

import asyncio
import gzip
import os
import tarfile

import pytest

from sandmesh import InvalidArgumentError
from sandmesh._build_inputs import open_packed, read_own_rules
from sandmesh.cli.inputs import read_build_secret
from sandmesh.dockerignore import Ignore
from sandmesh_worker.templates import limits
from sandmesh_worker.templates.context import load_context, load_parts
from sandmesh_worker.templates.selection import Placing, select
from sandmesh_worker.templates.tars import Budget
from tests.templates.images import entry, folder, link, tar_of


@pytest.mark.parametrize(
    ("rules", "excluded", "kept"),
    [
        ("*.md\n!README.md", "a.md", "README.md docs/b.md"),
        ("**/*.pyc", "a.pyc a/b/c.pyc", "a.py"),
        ("/build/\n# build2", "build build/a/b", "src/build build2"),
        ("*\n!src/**/keep", "other src/a", "src/keep src/a/keep/file"),
        ("docs/**", "docs/a docs/a/b", "docs"),
        ("temp?\n[^a-y]\n\\*", "temp1 z *", "temp a"),
        ("\ufeff.git\r\n  .env  \r\n", ".git/config .env", ".gitignore"),
    ],
)
def test_ignore_rules_follow_dockers(rules, excluded, kept):
    ignore, paths = Ignore(rules.encode()), f"{excluded} {kept}".split()
    assert [path for path in paths if ignore.excludes(path)] == excluded.split()


def test_ignored_files_and_links_targets_never_leave_the_client(tmp_path):
    for name in ("app/main.py", "app/.env", "vendor/keep", "vendor/drop", "../private/key"):
        (path := tmp_path / "context" / name).parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (tmp_path / "context/out").symlink_to(tmp_path / "private")
    (tmp_path / "context/.dockerignore").write_text("**/.env\nvendor\n!vendor/keep\n")
    with open_packed(tmp_path / "context", "context") as file:
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            names = sorted(tar.getnames())
    assert names == [".dockerignore", "app", "app/main.py", "out", "vendor/keep"]


def test_rules_beside_a_dockerfile_replace_those_of_the_context(tmp_path):
    for name, text in {".dockerignore": "a", "app.Dockerfile.dockerignore": "b\n.*\napp.*"}.items():
        (tmp_path / name).write_text(text)
    for name in "ab":
        (tmp_path / name).touch()
    assert read_own_rules(tmp_path / "Dockerfile") is None
    with open_packed(tmp_path, "context", read_own_rules(tmp_path / "app.Dockerfile")) as file:
        file.seek(0)
        with tarfile.open(fileobj=file) as tar:
            assert tar.getnames() == ["a"]


def test_a_build_secret_comes_from_a_file_or_a_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKEN", "variable")
    (tmp_path / "key").write_bytes(b"\xff\r\n")
    for option in ("id=key", "id=key,src=key", "type=file,source=key,id=key"):
        assert read_build_secret(option) == ("key", b"\xff\r\n")
    for option in ("id=TOKEN", "id=a,env=TOKEN", "type=env,id=a,src=TOKEN"):
        assert read_build_secret(option)[1] == b"variable"
    for option in ("hunter2", "id=a,value=hunter2", "id=a,env=hunter2", "id=a,src=key,env=TOKEN"):
        with pytest.raises(InvalidArgumentError) as refused:
            read_build_secret(option)
        assert "hunter2" not in str(refused.value)


def selected(context, *arguments, excludes=(), parents=False):
    sources = context.find(arguments, parents=parents)
    return select(context, sources, excludes, Budget(1 << 20, 100))


def chosen(tmp_path, *arguments):
    entries = [
        entry(".dockerignore", "*.log"),
        *(entry(name, name) for name in ("a.txt", "b.txt", "c.log", "src/deep/main.py")),
        link("current", "src/deep"),
        link("host", "/etc/passwd"),
        link("loop", "loop"),
        link("same", "a.txt", tarfile.LNKTYPE),
    ]
    (tmp_path / "upload").write_bytes(tar_of(entries))
    budget = Budget(1 << 20, 100)
    context = asyncio.run(load_context(tmp_path / "upload", tmp_path / "plain", budget))
    context.apply_ignore_file(budget)
    selected(context, *arguments).pack(Placing(), tmp_path / "packed", budget)
    with tarfile.open(tmp_path / "packed") as tar:
        return {each.name: tar.extractfile(each).read().decode() for each in tar if each.isreg()}


def test_copy_chooses_files_wildcards_and_the_contents_of_folders(tmp_path):
    assert chosen(tmp_path, "*.txt", "same") == {
        "a.txt": "a.txt",
        "b.txt": "b.txt",
        "same": "a.txt",
    }
    assert chosen(tmp_path, "*.log", "none/*", "**/main.py") == {}
    assert chosen(tmp_path, "./src/") == {"deep/main.py": "src/deep/main.py"}
    assert chosen(tmp_path, "current/*.py") == {"main.py": "src/deep/main.py"}


@pytest.mark.parametrize("argument", ["c.log", "host", "../../etc/passwd", "loop"])
def test_copy_reaches_nothing_ignored_or_outside_the_context(argument, tmp_path):
    with pytest.raises(ValueError, match=r"does not exist|loop of links"):
        chosen(tmp_path, argument)


def context_of(tmp_path, entries, budget):
    (tmp_path / "upload").write_bytes(tar_of(entries))
    return asyncio.run(load_context(tmp_path / "upload", tmp_path / "plain", budget))


@pytest.mark.parametrize(
    "entries",
    [
        [entry(f"{number}/" + "x" * 9000) for number in range(8)],
        [link(str(number), "x" * 9000) for number in range(8)],
        [entry("x" * 9000 + "/folder" * 8)],
        [entry(str(n), pax_headers={"SCHILY.xattr.user.note": "x" * 9000}) for n in range(8)],
    ],
    ids=["names", "links", "implied folders", "attributes"],
)
def test_a_contexts_names_cannot_fill_the_workers_memory(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONTEXT_NAME_BYTES", 64 << 10)
    with pytest.raises(ValueError, match="names and attributes of its files"):
        context_of(tmp_path, entries, Budget(1 << 20, 100))


def test_parents_and_excludes_choose_within_the_paths_that_they_keep(tmp_path):
    names = ("a/b/one.py", "a/b/two.md", "a/top.py", "a/docs/keep", "a/docs/drop")
    context = context_of(tmp_path, map(entry, names), Budget(1 << 20, 100))

    def kept(*arguments, **options):
        selection = selected(context, *arguments, **options)
        return list(selection.files), sorted(selection.parents)

    assert kept("a/**/*.py", parents=True) == (["a/b/one.py", "a/top.py"], ["a", "a/b"])
    assert kept("a/./b/*.md", "none/*", parents=True) == (["b/two.md"], ["b"])
    assert kept("*/./top.py", parents=True) == (["top.py"], [])
    assert kept("a", excludes=["b", "docs", "!docs/keep"]) == (["docs/keep", "top.py"], ["docs"])
    assert kept("a/b/*", excludes=["*.md"]) == (["one.py"], [])
    with pytest.raises(ValueError, match="'a/none' does not exist"):
        kept("a/none", parents=True)


def test_hard_links_stay_links_only_within_one_source(tmp_path):
    entries = [
        entry("a/one", "data"),
        link("a/two", "a/one", tarfile.LNKTYPE),
        link("alias", "a/one"),
        entry("b/one", "other"),
        entry("a/pipe", kind=tarfile.FIFOTYPE),
        entry("a/device", kind=tarfile.CHRTYPE),
        link("a/same-device", "a/device", tarfile.LNKTYPE),
    ]
    context = context_of(tmp_path, entries, Budget(1 << 20, 100))
    assert list(selected(context, "a").files) == ["one", "pipe", "two"]
    assert selected(context, "a", "alias").links == {"two": "one"}
    assert selected(context, "a", "b").links == {}


def test_a_changed_attribute_changes_what_a_copy_hashes(tmp_path):
    def digest(note):
        (root := tmp_path / note).mkdir()
        (root / "file").touch()
        os.setxattr(root / "file", "user.note", note.encode())
        with open_packed(root, "context") as packed:
            packed.seek(0)
            (root / "upload").write_bytes(packed.read())
        budget = Budget(1 << 20, 100)
        context = asyncio.run(load_context(root / "upload", root / "plain", budget))
        return selected(context, "file").digest(budget)

    assert digest("one") != digest("two")


def test_a_folders_contents_exclude_neighbours_whose_names_begin_the_same(tmp_path):
    budget = Budget(1 << 20, 100)
    names = ("a.b", "a/1", "a/z/2", "a0", "ab/3")
    context = context_of(tmp_path, map(entry, names), budget)
    selected(context, "a").pack(Placing(), tmp_path / "packed", budget)
    with tarfile.open(tmp_path / "packed") as tar:
        assert tar.getnames() == ["1", "z", "z/2"]


def test_choosing_files_is_bounded_and_stops_with_the_build(tmp_path):
    budget = Budget(1 << 20, 100)
    context = context_of(tmp_path, [folder(str(number)) for number in range(60)], budget)
    with pytest.raises(ValueError, match="more than 100 files"):
        context.find(["*", "*"])
    with pytest.raises(ValueError, match="more than 100 files"):
        selected(context, ".", ".")

    def ended(count):
        raise InterruptedError

    budget.check = ended
    with pytest.raises(InterruptedError):
        context.find(["*.none"])


async def test_each_part_of_a_context_keeps_to_its_own_folder(tmp_path):
    async def load(**parts):
        (tmp_path / "input").write_bytes(b"".join(parts.values()))
        sizes = {key: len(data) for key, data in parts.items()}
        return await load_parts(tmp_path / "input", sizes, tmp_path / "plain", Budget(1 << 20, 99))

    first = gzip.compress(tar_of([folder("."), entry("a", "1"), link("b", "a", tarfile.LNKTYPE)]))
    context = await load(one=first, two=tar_of([entry("a", "22"), link("out", "/etc")]))
    found = context.find(["one/b", "two/a", "two/out"])
    assert [(each.member.size, each.member.linkname) for each in found] == [
        (1, ""),
        (2, ""),
        (0, "/etc"),
    ]
    for bad in (first[:-9], tar_of([entry("../one/a")])):
        with pytest.raises(ValueError, match="in the upload two, "):
            await load(one=first, two=bad, three=first)
