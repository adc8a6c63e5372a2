"""The builder's steps as a Dockerfile, read back by the real planner and the real shell."""

import json
import random
import socket
import subprocess
from itertools import chain

import pytest

from sandmesh.v1.templates_pb2 import BuildLogEvent, Template
from sandmesh_common.dockerfile.copies import Copy
from sandmesh_common.dockerfile.modes import changed_mode
from sandmesh_common.dockerfile.runs import Run
from sandmesh_common.dockerfile.scope import Config
from sandmesh_common.dockerfile.stages import make_plan
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import as_uuid, from_uuid, new_id
from sandmesh_gateway.e2b.bodies import parse
from sandmesh_gateway.e2b.templates import logs
from sandmesh_gateway.e2b.templates.builds import Source, request_of
from sandmesh_gateway.e2b.templates.dockerfile import step_at
from tests.e2b.sdk_process import URLS, run_program

HASH = "ab" * 32
PIECES = ("\n", "\r", "\\", '"', "'", " ", "\t", "`", "$(", "$$", "$1", "<<EOF", "#", "=", "}")
PIECES += ("é", "\u2028", "\x85", "\nRUN x", "--from=", "a", ",")


def step(kind, *arguments, **more):
    return {"type": kind, "args": arguments, "filesHash": HASH, **more}


def translate(*steps, parent=None, may_write_policy=False, **fields):
    body = json.dumps({"fromImage": "debian", "steps": steps, **fields}).encode()
    return request_of(parse(Source, body), parent, may_write_policy=may_write_policy)


def planned(request):
    """The actions of each E2B step, and the template's defaults."""
    origin = request.dockerfile.split()[1]
    base = Config(user="app", cwd="/srv", env={"PATH": "/opt/bin:/usr/bin", "OWN": "image"})
    plan = make_plan(request.dockerfile, request.build_args, bases={origin: base})
    assert not plan.problems
    [stage], actions = plan.stages, {}
    for each in stage.steps:
        if each.action:
            actions.setdefault(step_at(each.instruction.line), []).append(each.action)
    return actions, stage.config


def test_any_text_stays_text_in_every_kind_of_step():
    chance = random.Random(16)
    for _ in range(150):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 6)))
        actions, config = planned(
            translate(
                step("ENV", "A", text, "B", text),
                step("WORKDIR", f"/{text}"),
                step("COPY", f"from{text}", f"to{text}"),
                step("RUN", text),
            )
        )
        assert actions.keys() == {"base", "2", "3", "4", "finalize"}, text
        [copy], [run] = actions["3"], actions["4"]
        assert (copy.sources, copy.destination) == ((f"{HASH}/from{text}",), f"/{text}/to{text}")
        assert (run.argv[-1], run.env["A"], run.env["B"]) == (text, text, text)
        assert run.cwd == config.cwd == f"/{text}"


def test_steps_run_as_user_in_their_users_home_until_they_are_told_otherwise():
    actions, config = planned(
        translate(
            step("RUN", "one"),
            step("RUN", "two", "root"),
            step("USER", "builder"),
            step("COPY", "a", "b"),
            step("WORKDIR", "app"),
            step("RUN", "three", "root"),
            step("RUN", "four"),
        )
    )
    runs = [actions[number][0] for number in "1267"]
    assert [(run.argv[-1], run.user, run.cwd) for run in runs] == [
        ("one", "user", "/home/user"),
        ("cd; two", "root", "/home/user"),
        ("three", "root", "/app"),
        ("four", "builder", "/app"),
    ]
    assert "add_user" in actions["3"][0].argv[-1]
    assert (actions["4"][-1].destination, actions["4"][-1].owner) == ("/home/builder/b", "builder")
    assert (config.user, config.cwd) == ("builder", "/app")


def test_a_new_users_commands_and_copies_share_one_folder():
    actions, config = planned(
        translate(step("USER", "www-data"), step("RUN", "one"), step("COPY", "a", "b"))
    )
    run, copy = actions["2"][-1], actions["3"][-1]
    assert (run.argv[-1], run.cwd, copy.destination) == ("one", config.cwd, f"{config.cwd}/b")


def test_values_have_the_variables_of_roots_shell_until_a_step_sets_them():
    steps = step("ENV", "A", "$USER ${PWD}"), step("ENV", "USER", "me"), step("ENV", "B", "$USER")
    [run] = planned(translate(*steps, step("RUN", "x")))[0]["4"]
    assert (run.env["A"], run.env["B"]) == ("root /root", "me")


def test_a_build_with_the_internet_does_not_reuse_the_set_up_of_one_without():
    offline, online = (planned(translate(may_write_policy=may))[0] for may in (False, True))
    assert offline["base"][0].argv != online["base"][0].argv


def test_a_pattern_copies_all_that_the_client_packed_below_its_fixed_part():
    for source, fixed in [(".", ""), ("./src/", "/src"), ("src/**/*.py", "/src"), ("*.txt", "")]:
        request = translate(step("COPY", source, "/app/", "root", "0640"))
        assert planned(request)[0]["1"] == [
            Copy((HASH + fixed,), "/app", to_folder=True, owner="root", mode="u=rw,g=r,o=")
        ]
        assert request.context_keys == [HASH]


@pytest.mark.parametrize("mode", ["000", "0754", "4755", "2070", "1777"])
def test_a_mode_replaces_all_of_a_files_own(mode):
    [copy] = planned(translate(step("COPY", "a", "/b", "", mode)))[0]["1"]
    assert changed_mode(0o7777, copy.mode, is_folder=False) == int(mode, 8)


def test_variables_reach_steps_the_start_command_and_later_builds_but_no_sandbox():
    values = ("TOKEN", "$OWN `id` $(id) \\\n'\"", "a.b", "$HOME/x", "PATH", "/venv/bin:$PATH")
    request = translate(step("ENV", *values), step("RUN", "x"), startCmd="printenv TOKEN a.b")
    actions, config = planned(request)
    wanted = {"TOKEN": "image `id` $(id) \\\n'\"", "a.b": "/root/x"}
    assert wanted.items() <= actions["2"][0].env.items()
    assert config.env.keys() == {"PATH", "OWN"}
    assert config.env["PATH"] == "/venv/bin:/opt/bin:/usr/bin"
    started = subprocess.check_output(request.start.argv, env={"OWN": "image"}, text=True)
    assert started == "".join(f"{value}\n" for value in wanted.values())

    parent = Template(digest=f"sha256:{HASH}", cwd="/srv", labels=config.labels)
    [inheriting] = planned(translate(step("RUN", "x"), parent=parent))[0]["1"]
    assert isinstance(inheriting, Run)
    assert wanted.items() <= inheriting.env.items()
    assert inheriting.cwd == "/srv"


@pytest.mark.parametrize(
    ("values", "printed"),
    [
        (["${OWN#<(touch ran)}"], "image\n"),
        (["${OWN/i/<(>ran)}"], "<(>ran)mage\n"),
        (["${OWN#'}", "'<(touch ran)}"], "image\n'<(touch ran)}\n"),
        (["${OWN/i/&}", "${OWN/i/~}"], "&mage\n~mage\n"),
        (["${UNSET:-it's (so)}"], "it's (so)\n"),
    ],
)
def test_a_start_command_gets_a_value_as_the_steps_did_and_runs_none_of_it(
    tmp_path, values, printed
):
    names = [f"V{index}" for index in range(len(values))]
    assigning = step("ENV", *chain(*zip(names, values, strict=True)))
    request = translate(assigning, step("RUN", "x"), startCmd=f"printenv {' '.join(names)}")

    env = {"OWN": "image", "HOME": str(tmp_path)}
    ran = subprocess.run(request.start.argv, env=env, cwd=tmp_path, capture_output=True, text=True)

    assert (ran.stdout, list(tmp_path.iterdir())) == (printed, [])
    assert [planned(request)[0]["2"][0].env[name] for name in names] == printed.splitlines()


def test_waiting_for_a_port_or_a_process_needs_neither_ss_nor_pgrep():
    def is_ready(command):
        argv = translate(readyCmd=command).start.ready_argv
        assert argv[-1].startswith("grep ")
        return not subprocess.run(argv).returncode

    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        forms = (f'[ -n "$(ss -Htuln sport = :{port})" ]', f"ss -tuln | grep :{port}")
        assert not any(map(is_ready, forms))
        server.listen()
        assert all(map(is_ready, forms))
    assert is_ready("pgrep 'py(test|thon)' > /dev/null")
    assert not is_ready("pgrep no-such-name > /dev/null")


def test_skipping_the_cache_begins_at_its_step():
    request = translate(
        step("RUN", "a"), step("RUN", "b", force=True), step("RUN", "c", force=True)
    )
    assert (step_at(request.no_cache_from_line), request.no_cache) == ("2", False)
    assert translate(force=True).no_cache


def test_only_a_key_that_may_write_policies_builds_with_the_internet():
    assert not translate().HasField("network_policy")
    assert translate(may_write_policy=True).network_policy.allow_public


def test_a_login_goes_to_the_images_registry_and_a_clouds_is_refused_by_name():
    login = {"type": "registry", "username": "me", "password": "secret"}
    [sent] = translate(fromImage="r.example.com/app", fromImageRegistry=login).registry_logins
    assert (sent.registry, sent.username, sent.password) == ("r.example.com", "me", "secret")
    with pytest.raises(ServiceError, match="does not support a registry login of the type 'aws'"):
        translate(fromImageRegistry={"type": "aws", "awsSecretAccessKey": "secret"})


@pytest.mark.parametrize(
    "bad",
    [
        step("ADD", "a", "b"),
        step("RUN"),
        step("RUN", "a\0"),
        step("RUN", "a", "root\nRUN b"),
        step("USER", "$(id)"),
        step("ENV", "A"),
        step("ENV", "A B", "c"),
        step("ENV", "A", "${open:-", "B", "}"),
        step("WORKDIR", ""),
        step("COPY", "../a", "b"),
        step("COPY", "a", "b", "user --from=other"),
        step("COPY", "a", "b", "", "rwx"),
        step("COPY", "a", "b", filesHash="../x"),
    ],
)
def test_a_malformed_step_names_itself(bad):
    with pytest.raises(ServiceError, match=rf"step 2 \('{bad['type']}'\)") as caught:
        translate(step("RUN", "true"), bad)
    assert caught.value.reason is Reason.INVALID_FIELD


def test_a_dockerfile_with_a_bom_or_crlf_is_sent_as_a_clean_one(tmp_path):
    run_program(dict.fromkeys(URLS, "http://127.0.0.1:9"), "dockerfiles.py", str(tmp_path))


def test_a_builds_id_is_a_uuid_and_back():
    assert from_uuid("bld", as_uuid(build_id := new_id("bld"))) == build_id


class FakeLog:
    """Streams a log in small pieces, and counts the bytes that it is asked for."""

    def __init__(self):
        self.data, self.sent = b"", 0

    async def stream(self, _, on_event, *, offset, **__):
        for start in range(offset, len(self.data), 1000):
            self.sent += len(piece := self.data[start : start + 1000])
            await on_event(BuildLogEvent(chunk={"data": piece}))


async def test_polls_get_each_entry_once_and_read_little_twice():
    whole, chance = b"short\n" * 3000 + b"x" * 9000 + b"\n\nlast\n", random.Random(16)
    log, build_id, seen = FakeLog(), new_id("bld"), []
    while seen[-1:] != ["last"]:
        log.data = whole[: len(log.data) + chance.randrange(2000)]
        seen += [each["message"] for each in await logs.read(log, build_id, len(seen), 500)]
    assert seen == ["short"] * 3000 + ["x" * 4096, "x" * 4096, "x" * 808, "", "last"]
    assert log.sent < 3 * len(whole)
    # As at another gateway, or for another reader.
    assert [each["message"] for each in await logs.read(log, build_id, 2999, 9)] == seen[2999:]
