"""Cells and contexts in a real sandbox from `base`, which has bash and Node but no ipykernel."""

import json
import urllib.request

import pytest

import sandmesh
from sandmesh_checks.harness.waiting import wait_until


def test_a_cell_streams_its_output_and_any_client_can_read_it_again(client, box):
    seen = []

    def release(text):
        seen.append(text)
        box.files.write("/tmp/seen", b"")

    code = (
        "console.log('a'); const x = 6;\n"
        "while (!require('fs').existsSync('/tmp/seen')) await new Promise((r) => setTimeout(r, 9));"
        "[x * 7, process.env.GREETING, process.env.OWN]"
    )
    run = box.run_code(
        code, language="javascript", env={"OWN": "1"}, on_stdout=release, on_result=seen.append
    )
    assert seen == ["a\n", *run.results]
    assert run.results[0]["application/json"] == [42, "hello", "1"]
    assert client.sandbox(box.id).execution(run.process_id) == run
    result = box.process(run.process_id).wait()
    assert (result.text, result.truncated) == ("a\n", False)

    timed_out = box.run_code("while (true) {}", context="javascript", timeout=0.3)
    assert (timed_out.outcome, timed_out.error.name) == ("timed_out", "TimeoutError")
    assert box.run_code("x", context="javascript").text == "6"
    dead = box.run_code("process.exit(0)", context="javascript")
    assert (dead.error.name, dead.state_lost) == ("DeadKernel", True)


def test_contexts_are_apart_and_can_be_interrupted_restarted_and_deleted(box):
    context = box.contexts.create("job", language="bash", cwd="/etc", user="root")
    assert box.run_code("X=1; echo $(id -u) $PWD", context=context).stdout == "0 /etc\n"
    assert box.run_code("echo $X", language="bash").stdout == "\n"
    with pytest.raises(sandmesh.ConflictError, match="another language"):
        box.run_code("1", context="job", language="python")

    stop = lambda _: box.contexts.interrupt("job")  # noqa: E731
    interrupted = box.run_code("echo now; sleep 999; echo no", context="job", on_stdout=stop)
    assert (interrupted.error.name, "no\n" in interrupted.stdout) == ("CommandFailed", False)
    assert box.run_code("sleep 888 & echo $X", context="job").stdout == "1\n"

    restart = lambda _: box.contexts.restart("job")  # noqa: E731
    assert box.run_code("echo now; sleep 999", context="job", on_stdout=restart).state_lost
    assert box.run_code("echo $X $PWD", context="job").stdout == "/etc\n"
    wait_until(lambda: box.run("pgrep -f 'sleep 88[8]'").exit_code, "its jobs to end")

    box.contexts.delete("job")
    assert "job" not in [each.name for each in box.contexts.list()]
    with pytest.raises(sandmesh.NotFoundError):
        box.contexts.restart("job")


def test_python_without_ipykernel_says_what_to_do(box):
    with pytest.raises(sandmesh.ProcessStartError, match=r"`interpreter`.*pip install ipykernel"):
        box.run_code("1")


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"language": "ruby"}, "language"),
        ({"context": "../x"}, "context"),
        ({"context": "bash", "language": "python"}, "language"),
        ({"code": "a\0"}, "code"),
        ({"code": "a" * (1 << 20)}, "code"),
        ({"timeout": -1}, "timeout"),
    ],
)
def test_a_bad_request_is_refused_by_name(box, options, field):
    with pytest.raises(sandmesh.InvalidArgumentError) as caught:
        box.run_code(**{"code": "1"} | options)
    assert caught.value.field == field


def test_over_http_a_repeat_runs_nothing_twice(box):
    box.run("true")
    session = box._session._granted

    def post(path, **body):
        headers = {"Authorization": f"Bearer {session.token}"}
        request = urllib.request.Request(session.url + path, json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request) as answer:
            return [json.loads(line) for line in answer]

    cell = {"code": "echo $((++N))é", "context": "http", "language": "bash", "requestId": "once"}
    for _ in range(2):
        _, printed, end = post(":runCode", **cell)
        assert (printed["stdout"], end["end"]["outcome"]["exitCode"]) == ("1é\n", 0)
    assert len(post(":runCode", **cell, offset=printed["offset"])) == 2
    assert post("/shells/http:run", command="exit 3")[-1]["outcome"]["exitCode"] == 3


def test_the_command_line_runs_a_file_as_windows_saves_it(on_stack, cli, box, tmp_path):
    (tmp_path / "cell.sh").write_text("Y=é\r\nprintf '%s\\033[2J\\n' $Y\r\n", encoding="utf-16")
    cli.ok("context", "create", box.id, "mine", "-l", "bash")
    assert cli.ok("run-code", box.id, "--context", "mine", "-f", "cell.sh") == "é\\x1b[2J"
    assert cli.json("run-code", box.id, "--context", "mine", "echo $Y")["stdout"] == "é\n"
    failed = cli("run-code", box.id, "--context", "mine", "false")
    assert (failed.status, failed.err) == (1, "sandmesh: CommandFailed: exited with status 1\n")
    cli.ok("context", "rm", box.id, "mine")
    assert "mine" not in cli.ok("context", "ls", box.id)
