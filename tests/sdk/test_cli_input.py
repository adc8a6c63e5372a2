"""What people type and save."""

import sys

import pytest
import typer

from sandmesh import InvalidArgumentError, SecretAttachment
from sandmesh.cli import inputs, overview, values
from sandmesh.cli.dispatch import load

ENV_FILE = """\
# a comment
PLAIN=one two
export EXPORTED = yes  # why

URL=http://x/#fragment?a=b
EMPTY=
UNSET= # for now
LITERAL="${PLAIN}"
DOUBLE="a \\"b\\" # c\\nd"
SINGLE='$HOME\\n'
WINDOWS=C:\\new
PEM="first
second"
NAME=Zoë
INHERITED
ABSENT
"""
ENV = {
    "PLAIN": "one two",
    "EXPORTED": "yes",
    "URL": "http://x/#fragment?a=b",
    "EMPTY": "",
    "UNSET": "",
    "LITERAL": "${PLAIN}",
    "DOUBLE": 'a "b" # c\nd',
    "SINGLE": "$HOME\\n",
    "WINDOWS": "C:\\new",
    "PEM": "first\nsecond",
    "NAME": "Zoë",
    "INHERITED": "mine",
}


@pytest.mark.parametrize(
    ("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), ("\r\n", "utf-16")]
)
def test_an_env_file_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, newline, encoding):
    monkeypatch.setenv("INHERITED", "mine")
    (tmp_path / "env").write_bytes(ENV_FILE.strip().replace("\n", newline).encode(encoding))
    assert inputs.read_env_file(str(tmp_path / "env")) == ENV


@pytest.mark.parametrize(
    "line", [b'B="hunter2', b"B: hunter2", b"B:hunter2", b"=hunter2", b"B=hunter2\xe9"]
)
def test_a_bad_env_line_is_named_but_not_quoted(tmp_path, line):
    (tmp_path / "env").write_bytes(b"A=1\n\n" + line + b"\n")
    with pytest.raises(InvalidArgumentError, match="line 3") as caught:
        inputs.read_env_file(str(tmp_path / "env"))
    assert "hunter2" not in str(caught.value)


def test_an_endless_file_is_refused():
    with pytest.raises(InvalidArgumentError, match="larger than"):
        inputs.read_env_file("/dev/zero")


@pytest.mark.parametrize(
    ("parse", "text", "expected"),
    [
        (values.duration, "90", 90),
        (values.duration, " 1H 30m", 5400),
        (values.duration, "250ms", 0.25),
        (values.mebibytes, "512", 512),
        (values.mebibytes, "1.5 GiB", 1536),
        (values.mebibytes, "256MB", 256),
        (values.signal_number, "sigterm", 15),
        (values.signal_number, "WINCH", 28),
        (values.signal_number, "2", 2),
        (values.label_filter, ["a=b=c", "d"], {"a": "b=c", "d": None}),
        (
            values.secret_attachments,
            ["s,env=KEY,method=GET,method=PUT,path=/v1"],
            [SecretAttachment("s", "KEY", ["GET", "PUT"], "/v1")],
        ),
    ],
)
def test_values_are_read_as_typed(parse, text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    ("parse", "text"),
    [
        *((values.duration, text) for text in ("", "-1", "nan", "1,5m", "1h30")),
        *((values.mebibytes, text) for text in ("0.3m", "512k", "lots")),
        (values.signal_number, "STOPP"),
        (values.label_filter, ["a=1", "a=2"]),
        (values.secret_attachments, ["s,paht=/v1"]),
    ],
)
def test_a_doubtful_value_is_refused(parse, text):
    with pytest.raises(typer.BadParameter):
        parse(text)


def test_every_command_has_help(cli):
    for name, (module, _) in overview.COMMANDS.items():
        below = [] if module in overview.STANDALONE else getattr(load(name), "commands", [""])
        for words in (f"{name} {each}".split() for each in below):
            assert cli.ok(*words, "--help").startswith(f"Usage: sandmesh {' '.join(words)} ")


@pytest.mark.parametrize(
    ("argv", "status", "advice"),
    [
        (["supsend"], 2, "did you mean `suspend`"),
        (["ls", "--lable", "x"], 2, "sandmesh ls --help"),
        (["rm"], 2, "either sandboxes or --label"),
        (["rm", "--label", "job"], 2, "KEY=VALUE"),
        (["run"], 125, "COMMAND"),
        (["run", "--timeout", "soon", "true"], 125, "such as 30s"),
        (["run", "--policy", "p", "--allow", "a.example", "true"], 125, "not both"),
        (["create", "--policy-file", "/nonexistent"], 1, "cannot read /nonexistent"),
        (["ls"], 1, "sudo sandmesh up"),
        (["env"], 1, "sudo sandmesh up"),
        (["user", "ls"], 1, "sandmesh login"),
    ],
)
def test_a_mistake_gets_one_line_of_advice(bare_environment, cli, argv, status, advice):
    ran = cli(*argv)
    assert (ran.status, ran.out, ran.err.count("\n")) == (status, "", 1)
    assert advice in ran.err


def test_a_plain_install_is_told_of_the_server_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, overview.SERVER, None)
    ran = cli("up")
    assert (ran.status, "[server]" in ran.err) == (1, True)


def test_a_policy_file_can_be_tried_with_no_stack(bare_environment, cli, tmp_path):
    path = tmp_path / "policy"
    path.write_bytes("*.example.com\r\ndeny bad.example.com\r\n".encode("utf-8-sig"))
    explain = ("egress", "explain", "--policy-file", str(path))
    assert cli.json(*explain, "https://good.example.com/")["allowed"]
    assert "the rule 'bad.example.com' denies it" in cli.ok(*explain, "bad.example.com")
