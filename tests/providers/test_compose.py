"""Compose files are read as Docker Compose reads them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh import InvalidArgumentError
from sandmesh.providers.compose.interpolation import interpolate
from sandmesh.providers.compose.project import load
from sandmesh.providers.compose.syntax import mebibytes, seconds
from tests.providers.files import write_files

VARIABLES = {"SET": "v", "EMPTY": ""}


def loaded(folder, files, *names, **variables):
    write_files(folder, files)
    return load([folder / name for name in names or ["compose.yaml"]], folder, variables)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$SET/${SET}x/$UNSET/$$SET/$1/$", "v/vx//$SET/$1/$"),
        ("${EMPTY:-d} ${EMPTY-d} ${UNSET-d} ${SET:-d}", "d  d v"),
        ("${EMPTY:+r} ${EMPTY+r} ${UNSET+r} ${SET:+r}", " r  r"),
        ("${UNSET:-${EMPTY:-${SET}}}} ${SET:-${UNSET:?unused}}", "v} v"),
        ('${UNSET:-{"a": 1}} ${EMPTY?}{}', '{"a": 1} {}'),
    ],
)
def test_variables_are_substituted(text, expected):
    assert interpolate(text, VARIABLES) == expected


@given(st.text("${}:-+?SET x"))
def test_a_value_is_never_substituted_again(text):
    assert interpolate("${A}", {"A": text}) == interpolate(text.replace("$", "$$"), {}) == text


def test_sizes_and_durations_have_dockers_units():
    sizes = ["512m", "0.5gb", "512MiB", 1 << 29, "524288K"]
    assert [mebibytes(each) for each in sizes] == [512] * 5
    assert [seconds(each) for each in ("1m30s", "1.5m", "90000ms", 0)] == [90, 90, 90, 0]


def test_scalars_are_those_of_yaml_1_2(tmp_path):
    text = """
        x-common: &common {image: app, restart: no}
        services:
          a:
            <<: *common
            ports: [22:22]
            environment: {ON: on, DAY: 2024-01-02, FLAG: true, COUNT: 3, GIVEN: , ABSENT: }
    """
    assert loaded(tmp_path, {"compose.yaml": text}, GIVEN="g").services["a"] == {
        "image": "app",
        "restart": "no",
        "ports": ["22:22"],
        "environment": {
            "ON": "on",
            "DAY": "2024-01-02",
            "FLAG": "true",
            "COUNT": "3",
            "GIVEN": "g",
        },
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tmp_path, encoding):
    files = {
        "compose.yaml": "services:\n  a:\n    image: $IMAGE\n    env_file: a.env\n",
        ".env": "IMAGE=app\n",
        "a.env": "NAME=é${IMAGE}\nRAW='$IMAGE'\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    expected = {"image": "app", "environment": {"NAME": "éapp", "RAW": "$IMAGE"}}
    assert loaded(tmp_path, {}).services["a"] == expected


WITH_ENV_FILE = {"compose.yaml": "services: {a: {image: x, env_file: a.env}}"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# note\n\n export A = one two # note\nB=x#y", {"A": "one two", "B": "x#y"}),
        ("A: 1\nB:http://b", {"A": "1", "B": "http://b"}),
        ("A=1\nB=$A\nA=${A}2", {"A": "12", "B": "1"}),
        ("A=1\nB='$A'\nC=$A", {"A": "1", "B": "$A", "C": "1"}),
        (r"A='it\'s $5 in c:\\d' # note", {"A": r"it's $5 in c:\\d"}),
        (r'A="pa\$word\t\"\0101\" \d\\"', {"A": 'pa$word\t"A" \\d\\'}),
        ('A="one\n# two"\nB=\nUNSET', {"A": "one\n# two", "B": ""}),
    ],
)
def test_an_env_file_is_read_as_compose_reads_it(tmp_path, text, expected):
    project = loaded(tmp_path, WITH_ENV_FILE | {"a.env": text})
    assert project.services["a"]["environment"] == expected


@pytest.mark.parametrize(
    "line", ['B="secret', "B='se'cret", "set B=secret", "[secret] B", "=secret"]
)
def test_a_bad_line_of_an_env_file_is_named_and_not_shown(tmp_path, line):
    with pytest.raises(
        InvalidArgumentError, match=r"a\.env: line 3: it is not NAME=VALUE"
    ) as raised:
        loaded(tmp_path, WITH_ENV_FILE | {"a.env": f"A=1\n\n{line}\nC=3"})
    assert "cret" not in str(raised.value)


def test_a_later_file_is_merged_over_an_earlier_one(tmp_path):
    files = {
        "one.yaml": """
            services:
              a:
                build: app
                command: [first, x]
                environment: [A=1, B=1]
                volumes: ["./old:/data", "/cache"]
                expose: [1]
                dns: [x]
                user: app
        """,
        "two.yaml": """
            services:
              a:
                build: {target: test}
                command: second 'y z'
                environment: {B: 2}
                volumes: ["new:/data:ro"]
                expose: [1, 2]
                dns: !override [y]
                user: !reset null
              debug: {image: tools, profiles: [debug]}
        """,
    }
    assert loaded(tmp_path, files, *files).services == {
        "a": {
            "build": {"context": f"{tmp_path}/app", "target": "test"},
            "command": ["second", "y z"],
            "environment": {"A": "1", "B": "2"},
            "volumes": [
                {"type": "volume", "source": "new", "target": "/data", "read_only": True},
                {"type": "volume", "target": "/cache"},
            ],
            "expose": [1, 2],
            "dns": ["y"],
        }
    }


def test_included_and_extended_files_keep_their_own_folders(tmp_path):
    files = {
        "compose.yaml": """
            include: [db/compose.yaml]
            services:
              a: {extends: {file: common/base.yaml, service: base}, user: me}
        """,
        "db/compose.yaml": "services: {db: {build: $WHERE}}",
        "db/.env": "WHERE=image",
        "common/base.yaml": "services: {base: {build: {target: t}, user: root}}",
    }
    assert loaded(tmp_path, files).services == {
        "a": {"build": {"context": f"{tmp_path}/common", "target": "t"}, "user": "me"},
        "db": {"build": {"context": f"{tmp_path}/db/image"}},
    }


BOMB = "x-0: &a0 [0, 0]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "it has no services"),
        ("- a", "its top level must be a mapping"),
        ("service: {}", "the top-level key 'service'"),
        ("services:\n\ta: 1", "line 2, column 1: "),
        ("services:\n  a: {image: x}\n  a: {image: y}", "line 3 repeats 'a'"),
        ("services: {a: {user: x}}", "services.a has neither an image nor a build"),
        ("services: {a: {image: '${TAG:?say which}'}}", "TAG needs a value: say which"),
        ("services: {a: {image: '${TAG'}}", "malformed"),
        ("services: {a: {image: '${TAG:-x'}}", "never closed"),
        ('services: {a: {image: x, command: "echo \'"}}', "services.a.command: No closing"),
        ("services: {a: {image: x, volumes: ['a:/b:fast']}}", "unknown mode 'fast'"),
        ("services: {a: {image: x, env_file: absent}}", "absent: No such file"),
        ("services: {a: {build: 'https://example.com/x.git'}}", "a remote context"),
        ("services: {a: {extends: a}}", "cycle"),
        ("include: [compose.yaml]", "cycle"),
        ("services: &a {a: *a}", "contains itself"),
        pytest.param(BOMB, "over 100,000 values", id="aliases"),
    ],
)
def test_a_mistake_names_its_file_and_cause(tmp_path, text, words):
    with pytest.raises(InvalidArgumentError) as raised:
        loaded(tmp_path, {"compose.yaml": text})
    assert str(raised.value).startswith(f"{tmp_path}/compose.yaml: ")
    assert words in str(raised.value)
