"""Dockerfiles, `.dockerignore`, and what `COPY` chooses."""

import asyncio
import tarfile

import pytest

from sandmesh._build_inputs import open_packed, read_dockerfile
from sandmesh.dockerignore import Ignore
from sandmesh_common.dockerfile.parser import DockerfileError, parse
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.dockerfile.stages import make_plan
from sandmesh_common.dockerfile.words import expand
from sandmesh_worker.templates import defaults, limits
from sandmesh_worker.templates.context import Placing, load_context
from sandmesh_worker.templates.copying import read_copy
from sandmesh_worker.templates.tars import Budget
from sandmesh_worker.templates.unpacking import empty_defaults
from tests.templates.images import entry, folder, link, tar_of

CLEAN = """\
# A comment.
FROM base AS app
ENV A=1 \\
    # Between continued lines.

    B="two words"
COPY --chown=user ["a b", "/c/"]
RUN echo "it's" $A
"""


def meaning(text):
    return [(each.line, each.keyword, each.flags, each.arguments) for each in parse(text)]


def test_instructions_keep_their_lines_flags_and_arguments():
    assert meaning(CLEAN) == [
        (2, "FROM", {}, ("base", "AS", "app")),
        (3, "ENV", {}, ("A=1", 'B="two words"')),
        (7, "COPY", {"chown": "user"}, ("a b", "/c/")),
        (8, "RUN", {}, ('echo "it\'s" $A',)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("FROM", "from").replace("ENV", "Env").replace("RUN ", "run\t"),
        CLEAN.replace("base AS ", "base\xa0AS\xa0"),
        CLEAN.replace("\n", "  \n").rstrip(),
        CLEAN.replace("# A comment.", "# escape=`").replace("\\", "`"),
    ],
)
def test_a_dockerfile_reads_the_same_however_it_was_saved(text):
    assert meaning(text) == meaning(CLEAN)


def test_a_utf16_file_reads_the_same(tmp_path):
    (tmp_path / "dockerfile").write_text(CLEAN, encoding="utf-16")
    assert read_dockerfile(tmp_path / "Dockerfile") == CLEAN


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("HEALTHCHECK CMD true", "HEALTHCHECK is not supported"),
        ("onbuild RUN true", "ONBUILD is not supported"),
        ("RUNN true", "'RUNN' is not an instruction"),
        ("RUN --mount=type=cache,target=/a true", "--mount is not supported"),
        ("RUN cat <<EOF", "here-documents"),
        ("COPY one", "needs a source and a destination"),
        ("COPY --from=1 a b", "earlier stage"),
        ("ENV A", "needs NAME=VALUE"),
        ('ENV A="open', "never closed"),
        ("SHELL bash -c", "JSON list"),
        ("CMD [1]", "only strings"),
        ("FROM --platform=linux/arm64 base", "only the platform"),
        ("FROM $UNSET", "is empty"),
        ("FROM ${A/b/c}", "are supported"),
        ("WORKDIR", "needs an argument"),
    ],
)
def test_what_cannot_be_built_is_refused_with_its_line(line, why):
    with pytest.raises(DockerfileError, match=f"^Dockerfile line 3: .*{why}"):
        make_plan(f"FROM base\n\n{line}\n", {})


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$A/${A}b", "1/1b"),
        ("'$A'\"$A\"\\$A", "$A1$A"),
        ("${EMPTY:-x}${EMPTY-y}${NONE:-$A}", "x1"),
        ("${A:+x}${NONE:+y}", "x"),
        ('"a\\"b\\n" $', 'a"b\\n $'),
    ],
)
def test_variables_and_quotes_are_read_as_a_shell_would(word, value):
    assert expand(word, {"A": "1", "EMPTY": ""}) == value


def test_a_variable_cannot_double_without_end():
    text = "ARG A=xx\n" + "ARG A=$A$A\n" * 100 + "FROM base"
    with pytest.raises(DockerfileError, match="longer than"):
        make_plan(text, {})


def test_one_instruction_cannot_repeat_a_long_variable_without_end():
    variables = {"A": "x" * 60_000}
    with pytest.raises(DockerfileError, match=r"line 2: .*longer than"):
        make_plan("ARG A\nARG B=$A C=$A D=$A\nFROM base", variables)
    with pytest.raises(DockerfileError, match=r"line 1: .*longer than"):
        read_copy(parse("COPY $A $A $A /")[0], empty_defaults(), variables)


def test_only_the_stages_that_the_target_needs_are_planned():
    text = (
        "ARG TAG=1\nFROM tools:$TAG AS Maker\nFROM unused AS idle\n"
        "FROM scratch AS final\nCOPY --from=maker a b\nCOPY --from=other a b\nFROM later"
    )
    plan = make_plan(text, {"TAG": "2"}, "final")
    assert [stage.name for stage in plan.stages] == ["maker", "final"]
    assert plan.outside_names == {"tools:2": 2, "other": 6}


def test_instructions_change_the_defaults():
    template = empty_defaults().changed(cmd=["inherited"])
    text = (
        'ENV OLD style value\nENV PATH=/x:$PATH\nWORKDIR /a\nWORKDIR ../b\nSHELL ["bash", "-c"]\n'
        'ENTRYPOINT serve $PORT\nEXPOSE 80 53/UDP\nLABEL "a b"=c\nUSER 1:2'
    )
    for instruction in parse(text):
        template = defaults.apply(instruction, template, template.env, own_cmd=False)
    assert template.env == {"OLD": "style value", "PATH": f"/x:{empty_defaults().env['PATH']}"}
    assert (template.cwd, template.user, template.labels) == ("/b", "1:2", {"a b": "c"})
    assert (template.entrypoint, template.cmd) == (("bash", "-c", "serve $PORT"), ())
    assert template.ports == ("53/udp", "80/tcp")


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("python", "docker.io/library/python:latest"),
        ("team/app:v1", "docker.io/team/app:v1"),
        ("localhost:5000/a/b", "localhost:5000/a/b:latest"),
        (f"Example.com/a:v1@sha256:{'0' * 64}", f"example.com/a@sha256:{'0' * 64}"),
    ],
)
def test_a_reference_is_completed_as_docker_does(text, full):
    assert str(parse_reference(text)) == full


@pytest.mark.parametrize("text", ["", "-flag", "oci:/etc", "me:secret@host/a", "docker://a", "A"])
def test_a_reference_names_nothing_but_an_image_in_a_registry(text):
    with pytest.raises(ValueError, match="an image is named"):
        parse_reference(text)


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
    context.pack(context.find(arguments), Placing(), tmp_path / "packed", budget)
    with tarfile.open(tmp_path / "packed") as tar:
        return {each.name: tar.extractfile(each).read().decode() for each in tar if each.isreg()}


def test_copy_chooses_files_wildcards_and_the_contents_of_folders(tmp_path):
    assert chosen(tmp_path, "*.txt", "same") == {
        "a.txt": "a.txt",
        "b.txt": "b.txt",
        "same": "a.txt",
    }
    assert chosen(tmp_path, "./src/") == {"deep/main.py": "src/deep/main.py"}
    assert chosen(tmp_path, "current/*.py") == {"main.py": "src/deep/main.py"}


@pytest.mark.parametrize("argument", ["c.log", "*.log", "host", "../../etc/passwd", "loop"])
def test_copy_reaches_nothing_ignored_or_outside_the_context(argument, tmp_path):
    with pytest.raises(ValueError, match=r"does not exist|nothing matches|loop of links"):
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
    ],
    ids=["names", "links", "implied folders"],
)
def test_a_contexts_names_cannot_fill_the_workers_memory(entries, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONTEXT_NAME_BYTES", 64 << 10)
    with pytest.raises(ValueError, match="names of its files"):
        context_of(tmp_path, entries, Budget(1 << 20, 100))


def test_a_contexts_attributes_are_not_held_in_memory(tmp_path):
    file = entry("file", pax_headers={"SCHILY.xattr.user.note": "x" * 9000})
    [source] = context_of(tmp_path, [file], Budget(1 << 20, 100)).find(["file"])
    assert source.member.pax_headers == {}


def test_a_folders_contents_exclude_neighbours_whose_names_begin_the_same(tmp_path):
    budget = Budget(1 << 20, 100)
    names = ("a.b", "a/1", "a/z/2", "a0", "ab/3")
    context = context_of(tmp_path, map(entry, names), budget)
    context.pack(context.find(["a"]), Placing(), tmp_path / "packed", budget)
    with tarfile.open(tmp_path / "packed") as tar:
        assert tar.getnames() == ["1", "z", "z/2"]


def test_choosing_files_is_bounded_and_stops_with_the_build(tmp_path):
    budget = Budget(1 << 20, 100)
    context = context_of(tmp_path, [folder(str(number)) for number in range(60)], budget)
    with pytest.raises(ValueError, match="more than 100 files"):
        context.find(["*", "*"])
    with pytest.raises(ValueError, match="more than 100 files"):
        context.digest(context.find([".", "."]), Budget(1 << 20, 100))

    def ended(count):
        raise InterruptedError

    budget.check = ended
    with pytest.raises(InterruptedError):
        context.find(["*.none"])
