"""What a user of Docker, E2B or ssh tries first fails with the next step."""

import re
import shlex

import pytest

import sandmesh
from sandmesh.cli import hints, overview


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("stop box", "`suspend` .* `pause`"),
        ("start box", "`wake`"),
        ("ssh box", "`shell"),
        ("shell box ls", "`-c`"),
        ("sandbox list", "`sandmesh ls`"),
        ("pull python:3.12", "--image"),
        ("build .", "`template build"),
        ("ps", "`ls` lists sandboxes"),
        ("kill box", "`rm SANDBOX`"),
        ("exec -it box", "`shell"),
        ("run -it", "run -it bash"),
        ("run -p 8080:80 nginx", "port-forward"),
        ("run -v .:/app ls", "`cp`"),
        ("create --network=host", "--allow-public"),
        ("create --timeout 300", "--ttl"),
        ("create base bash", "`run --template"),
        ("cp -r a box:b", "directories"),
        ("cp a b box:c", "one source"),
        ("cp a:x b:y", "pipe"),
        ("logs --tail 5 box", "--offset"),
        ("preview box 8080:80", "port-forward"),
    ],
)
def test_another_tools_command_line_is_answered_with_this_ones(bare_environment, cli, line, words):
    ran = cli(*line.split())
    assert ran.status in (2, 125)
    assert re.search(words, ran.err), ran.err


def test_no_advice_is_for_a_command_that_exists():
    assert not hints.COMMANDS.keys() & {*overview.COMMANDS, *overview.ALIASES}


def test_what_only_the_server_can_refuse_has_its_next_step_too(on_stack, cli, shared_box, tmp_path):
    (tmp_path / "file").touch()
    for line, words in {
        "exec BOX 'ls -la'": "sh -c 'ls -la'",
        "exec BOX cd '/a b'": "sh -c " + shlex.quote("cd '/a b'"),
        "exec BOX A=1 env": "sh -c 'A=1 env'",
        "exec root@BOX ls": "-u USER",
        "run python:3.12 python": "--image python:3.12",
        "create python:3.12": "--image",
        "create --allow '*'": "--allow-public",
        "egress allow BOX '*'": "`egress set`",
        "cp file BOX:/etc/file": "-u root",
        "cp BOX:/etc/shadow .": "-u root",
        "cp file BOX:no/such/file": "--parents",
        "cp 'BOX:/etc/*.conf' .": "wildcards",
        "cp file root@BOX:/etc": "-u USER",
    }.items():
        ran = cli(*shlex.split(line.replace("BOX", shared_box.id)))
        assert (ran.status != 0, words in ran.err, 'user="' in ran.err) == (True, True, False), ran
    assert cli("cp", "-u", "root", "file", f"{shared_box.id}:/etc/file").status == 0

    for mistake, words in (
        (lambda: shared_box.run(["ls -la"]), "one string"),
        (lambda: shared_box.files.write("/etc/other", ""), 'user="root"'),
        (lambda: shared_box.files.write("no/such/file", ""), "parents=True"),
    ):
        with pytest.raises(sandmesh.SandmeshError, match=words):
            mistake()


def test_another_sdks_names_are_answered_with_this_ones(gateway, fake_client):
    box = fake_client.create()
    for mistake, words in (
        (lambda: sandmesh.Sandbox.create(), r"Client\(\).create"),
        (lambda: sandmesh.AsyncClient.from_env(), r"Client\(\)"),
        (lambda: box.commands.run("ls"), "box.run"),
        (lambda: box.kill(), "box.delete"),
        (lambda: box.files.make_dir("a"), "mkdir"),
        (lambda: fake_client.create(envs={}), "`env`"),
        (lambda: fake_client.create(lables={}), "`labels`"),
        (lambda: box.run("ls", background=True), "box.start"),
        (lambda: box.run("ls", zzz=1), "unexpected keyword argument 'zzz'"),
    ):
        with pytest.raises((AttributeError, TypeError), match=words):
            mistake()
    assert not gateway.started


def test_a_session_with_no_url_says_what_to_set(gateway):
    with (
        sandmesh.Client() as client,
        pytest.raises(sandmesh.ConfigurationError, match="DATA_LISTEN"),
    ):
        client._connection.data_plane("")
