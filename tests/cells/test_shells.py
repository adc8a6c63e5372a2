"""Named shells, in a real sandbox."""

import asyncio

import pytest

import sandmesh


def assert_kept(shell):
    assert shell.run("pwd; printenv A; echo $B; f 2").text == "/tmp\n1\nx y\nf2\n"


def test_state_lasts_between_calls_and_clients_and_each_shell_has_its_own(stack, box, shell):
    async def from_another_client():
        async with sandmesh.AsyncClient(url=stack.url, api_key=stack.api_key) as other:
            return await other.sandbox(box.id).shell(shell.name).run("echo $A $GREETING; f 3 >&2")

    result = asyncio.run(from_another_client())
    assert (result.stdout, result.stderr, result.exit_code) == (b"1 hello\n", b"f3\n", 0)
    assert (shell.run("false").exit_code, shell.run("echo $?").text) == (1, "1\n")
    root = box.shell("as-root", user="root", cwd="/etc")
    assert root.run("echo $(id -u) $PWD $A").text == "0 /etc\n"
    assert sandmesh.ShellInfo("as-root", "root", "/etc", busy=False) in box.shells()
    with pytest.raises(sandmesh.ConflictError, match="another user"):
        box.shell("as-root", user="user").run("true")
    root.delete()
    assert "as-root" not in [each.name for each in box.shells()]


def test_no_command_wedges_it_or_costs_its_state(shell):
    framing = "".join(f"done-{number} 0\n" for number in range(40))
    shell.run("PATH=/opt/mine:$PATH; unset GREETING")
    for command, status, stdout in [
        ("cat; read line", 1, ""),
        ("echo 'open", 2, ""),
        ("if then", 2, ""),
        ("cat <<END\nnever ended", 0, "never ended\n"),
        (f"printf '{framing}'; sleep 0.1; (exit 5)", 5, framing),
        ("exec </dev/zero >/dev/null 2>&1; echo hidden", 0, ""),
        ("echo ${unset?}; echo no", 1, ""),
        ("break; PS1=x PROMPT_COMMAND='printf y'; alias echo=false; unalias echo; return 4", 4, ""),
        ("printf bye; exit 3; echo no", 3, "bye"),
        ("set -euo pipefail; false; echo no", 1, ""),
    ]:
        result = shell.run(command, timeout=60)
        assert (result.exit_code, result.text, result.state_lost) == (status, stdout, False), (
            command
        )
        assert_kept(shell)
    assert shell.run("echo ${PATH%%:*} $GREETING").text == "/opt/mine\n"


def test_a_timeout_ends_the_whole_command_and_spares_the_shell_and_its_earlier_jobs(shell):
    job = shell.run("(while sleep 1; do echo noise; done) & echo $!").text.strip()
    for command in [
        "sleep 777 & sleep 777",
        "while :; do :; done",
        "(while :; do /bin/true & /bin/true; done)",
        'echo "no$(sleep 777)"',
        "trap 'true' INT; (sleep 777; echo no) | cat",
    ]:
        result = shell.run(f"echo began; {command}; echo no", timeout=0.5)
        assert (result.outcome, result.text.replace("began\n", "")) == ("timed_out", ""), command
        assert_kept(shell)
    assert shell.run(f"kill -0 {job} && ! pgrep -f 'sleep 77[7]'").exit_code == 0


def test_calls_run_in_turn_and_one_that_waits_too_long_says_why(box, shell):
    first = shell.start("sleep 999")
    waited = shell.run("echo no", timeout=0.2)
    assert (waited.outcome, waited.text) == ("timed_out", "")
    assert first.id in waited.message
    second = shell.start("echo second")
    first.kill()
    assert (first.wait().signal, second.wait().text) == (9, "second\n")
    assert box.process(second.id).info.shell == shell.name


def test_a_shell_that_is_killed_says_so_and_the_next_call_gets_a_new_one(box, shell):
    result = shell.run("kill -9 $$")
    assert (result.signal, result.state_lost) == (9, True)
    pid, rest = shell.run("echo $$ $PWD $A").text.split(" ", 1)
    assert rest == "/tmp\n"
    box.run(f"kill -9 {pid}; while [ -e /proc/{pid} ]; do sleep 0.05; done")
    # No command may run as if its directory and variables were still there.
    lost = shell.run("echo no")
    assert (lost.outcome, lost.state_lost, lost.text) == ("lost", True, "")
    assert "signal 9" in lost.message
    assert shell.run("echo again").text == "again\n"


def test_the_command_line_runs_in_the_same_shell(on_stack, cli, box, shell):
    ran = cli("shell", box.id, "--name", shell.name, "-c", "f 1; cd /etc; (exit 7)")
    assert (ran.status, ran.out) == (7, "f1\n")
    assert shell.run("pwd").text == "/etc\n"
    assert shell.name in cli.ok("shells", "ls", box.id)
    cli.ok("shells", "rm", box.id, shell.name)
    assert shell.name not in cli.ok("shells", "ls", box.id)


def test_state_and_a_running_call_cross_suspend_fork_and_rollback(client):
    with client.create(env={"WHO": "parent"}) as box:
        shell = box.shell()
        shell.run("cd /tmp; export A=1; B='x y'; f() { echo f$1; }")
        running = shell.start("until [ -e go ]; do sleep 0.1; done; echo went")
        box.suspend()
        box.files.write("/tmp/go", b"")
        assert running.wait().text == "went\n"
        shell.run("exit")
        point = box.snapshot()
        (child,) = box.fork(env={"WHO": "it's a child"})
        try:
            assert_kept(child.shell())
            assert child.shell().run("A=2; echo $WHO").text == "it's a child\n"
            assert_kept(shell)
            shell.run("cd /; unset -f f; A=3")
            box.rollback(point.id)
            assert_kept(shell)
        finally:
            child.delete()
            client.snapshots.delete(point.id)


@pytest.mark.slow
def test_a_command_that_cannot_be_interrupted_costs_only_its_shell(shell):
    result = shell.run("trap '' INT 64; while :; do :; done", timeout=0.5)
    assert (result.outcome, result.state_lost) == ("timed_out", True)
    assert shell.run("echo again").text == "again\n"


@pytest.mark.slow
def test_much_output_and_running_out_of_memory_leave_the_shell_as_it_was(shell):
    assert shell.run("head -c 50M /dev/zero").stdout == bytes(50 << 20)
    assert shell.run("tail /dev/zero").outcome == "out_of_memory"
    assert_kept(shell)


@pytest.mark.slow
def test_a_thousand_calls_leave_no_descriptor_or_file_behind(box, shell):
    count = "ls /proc/1/fd /run/.sandmesh/* | wc -l"
    before = box.run(count, user="root").text
    for number in range(1100):
        assert shell.run(f"echo {number}").text == f"{number}\n"
    assert box.run(count, user="root").text == before


@pytest.mark.slow
@pytest.mark.parametrize("sh", ["/usr/bin/dash", "/proc/1/fd/1000/busybox"])
def test_an_image_without_bash_gets_sh(client, sh):
    with client.create() as box:
        remove = f"cp {sh} /tmp/sh && mv /tmp/sh /bin/sh && rm /usr/bin/bash"
        assert box.run(["sh", "-c", remove], user="root").exit_code == 0
        shell = box.shell()
        shell.run("cd /tmp; export A=1; B='x y'; f() { echo f$1; }")
        for command in ("sleep 777; echo no", "while :; do :; done"):
            result = shell.run(command, timeout=0.5)
            assert (result.outcome, result.text) == ("timed_out", "")
            assert_kept(shell)
        assert (shell.run("if then").exit_code, shell.run("cat").exit_code) == (2, 0)
        assert_kept(shell)
        assert shell.run("exit 3").exit_code == 3
        assert shell.run("pwd; printenv A; echo $B").text == "/tmp\n1\nx y\n"


@pytest.mark.slow
def test_a_sandbox_has_a_limited_number_of_shells(client):
    with client.create() as box:
        for number in range(32):
            box.shell(f"s{number}").run("true")
        with pytest.raises(sandmesh.CapacityError, match="at most 32"):
            box.shell("more").run("true")
        box.shell("s0").delete()
        assert box.shell("more").run("true").exit_code == 0
