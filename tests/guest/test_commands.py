"""What a command can rely on, in a real guest."""

import asyncio
import hashlib
import signal
from contextlib import aclosing

import pytest

from sandmesh.v1.processes_pb2 import Outcome, Terminal
from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.framing import MARKER
from sandmesh_worker.guest import limits
from tests.guest.commands import command

pytestmark = pytest.mark.asyncio(loop_scope="session")

TREE = "setsid sleep 7001 & sleep 7001 & echo ready; sleep 7001"


async def survivors(box) -> bytes:
    return (await box.run(["pgrep", "-f", "sleep 7001"])).stdout


async def test_every_byte_arrives_before_the_outcome(box):
    result = await box.run(["seq", "400000"])
    assert result.stdout == b"".join(b"%d\n" % number for number in range(1, 400001))
    assert result.exit_code == 0


async def test_bytes_are_unchanged_and_streams_stay_apart(box):
    script = r"printf 'a\n\n\0\377\342'; printf err > /dev/stderr; printf '\202\254'; exit 7"
    result = await box.run(script)
    assert (result.stdout, result.stderr) == (b"a\n\n\0\xff\xe2\x82\xac", b"err")
    assert result.exit_code == 7


async def test_arguments_and_environment_stay_text(box):
    odd = "$(id) `x` 'é' \"日本\"\n%s"
    script = 'printf "%s|" "$1" "$2" "$ODD" "$LANG"'
    text = await box.text(["sh", "-c", script, "sh", odd, ""], env={"ODD": odd, "LANG": "C"})
    assert text == f"{odd}||{odd}|C|"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "1000 1000 27 /home/user /home/user"),
        ({"user": "root", "cwd": "/tmp"}, "0 0 /root /tmp"),
        ({"user": "1000:users", "cwd": ".local"}, "1000 100 /home/user /home/user/.local"),
        ({"user": "4242"}, "4242 0 / /home/user"),
    ],
)
async def test_user_and_directory_apply(box, fields, expected):
    assert await box.text("echo $(id -u) $(id -G) $HOME $(pwd)", **fields) == expected


async def test_a_command_inherits_nothing_from_the_agent(box):
    status = await box.text(["grep", "-E", "^(SigIgn|SigBlk|CapPrm|Uid)", "/proc/self/status"])
    assert status.split()[1:] == ["1000"] * 4 + [
        word for name in ("SigBlk:", "SigIgn:", "CapPrm:") for word in (name, "0" * 16)
    ]
    assert (await box.text(["ls", "/proc/self/fd"])).split() == ["0", "1", "2", "3"]


@pytest.mark.parametrize(
    ("argv", "fields", "field", "named"),
    [
        (["nope"], {}, "argv", "'nope' was not found"),
        (["/etc/passwd"], {}, "argv", "permission denied"),
        (["true"], {"cwd": "/no/where"}, "cwd", "'/no/where' does not exist"),
        (["true"], {"cwd": "/root"}, "cwd", "closed to user 'user'"),
        (["true"], {"user": "ghost"}, "user", "'ghost'"),
        (["true"], {"user": "user:ghosts", "terminal": Terminal()}, "user", "'ghosts'"),
    ],
)
async def test_what_is_missing_is_named(box, argv, fields, field, named):
    before = len(box.processes.list(500).processes)
    with pytest.raises(ServiceError, match=named) as caught:
        await box.start(argv, **fields)
    assert caught.value.reason is Reason.PROCESS_NOT_STARTED
    assert caught.value.field == f"process.{field}"
    assert len(box.processes.list(500).processes) == before


async def test_a_repeated_start_runs_once(box):
    process = command("echo x >> /tmp/once", env={"SECRET": "s"})
    first, second = await asyncio.gather(*(box.guest.start_process(process) for _ in range(2)))
    await box.collect(process.id)
    third = await box.guest.start_process(process)
    assert first.pid == second.pid == third.pid
    assert (third.user, third.cwd, dict(third.env)) == ("user", "/home/user", {})
    assert await box.text(["cat", "/tmp/once"]) == "x"


async def test_a_background_child_outlives_the_outcome_and_can_still_write(box):
    child = "read _ < /tmp/go; head -c 2000000 /dev/zero && echo wrote > /tmp/done; sleep 7001"
    parent = await box.start(f"mkfifo /tmp/go /tmp/done; ({child}) & echo started")
    assert (await box.collect(parent)).text == "started"
    assert await box.text("echo > /tmp/go; cat /tmp/done", timeout=60) == "wrote"
    await async_wait_until(lambda: survivors(box))
    await box.guest.kill(parent)

    async def gone():
        return not await survivors(box)

    await async_wait_until(gone)


async def test_kill_ends_detached_children(box):
    process = await box.start(TREE)
    await box.expect(process, b"ready")
    assert await survivors(box)
    await box.guest.kill(process)
    outcome = (await box.collect(process)).outcome
    assert (outcome.kind, outcome.signal) == (Outcome.KIND_SIGNALED, signal.SIGKILL)
    assert not await survivors(box)


async def test_timeout_ends_detached_children(box):
    result = await box.run(TREE, timeout=1)
    assert (result.outcome.kind, result.exit_code) == (Outcome.KIND_TIMED_OUT, None)
    assert not await survivors(box)


async def test_setting_the_clock_fires_no_timeout(box):
    try:
        await box.text("date -s '+1 year'; sleep 0.3", user="root", timeout=600)
    finally:
        await box.guest.set_clock()


async def test_a_stalled_reader_holds_up_nobody(box):
    process = await box.start("head -c 3000000 /dev/urandom")
    async with aclosing(box.processes.read_output(process)) as stalled:
        first = (await anext(stalled)).chunk.data
        whole = (await box.collect(process)).stdout
    assert len(whole) == 3000000
    assert first + (await box.collect(process, len(first))).stdout == whole


async def test_endless_output_is_bounded_and_leaves_room_for_others(box, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESS_OUTPUT_BYTES", 1 << 20)
    process = await box.start(["yes"])
    await async_wait_until(lambda: box.processes.get(process).output_size > 4 << 20)
    assert await box.text(["echo", "hi"]) == "hi"
    await box.guest.kill(process)
    await box.collect(process)
    late = await box.collect(process)
    assert 0 < len(late.stdout) <= 1 << 20
    assert late.dropped + len(late.stdout) == box.processes.get(process).output_size


async def test_input_arrives_once_and_then_ends(box):
    data = (MARKER + bytes(range(256))) * 4000
    process = await box.start(["sha256sum"], stdin=True)
    for _ in range(2):
        assert not await box.guest.write_input(process, data, request_id="same")
    assert await box.guest.write_input(process, b"end", close=True)
    assert (await box.collect(process)).text[:64] == hashlib.sha256(data + b"end").hexdigest()
    assert await box.guest.write_input(process, b"late")


async def test_input_is_empty_unless_asked_for(box):
    assert await box.text(["cat"]) == ""


async def test_a_waiting_write_ends_with_the_process(box):
    process = await box.start(["sleep", "600"], stdin=True)
    write = asyncio.create_task(box.guest.write_input(process, bytes(1 << 20)))
    assert await box.text(["echo", "hi"]) == "hi"
    assert not write.done()
    await box.guest.kill(process)
    assert await write


async def test_a_terminal_has_a_size_and_job_control(box):
    script = "stty size; read _; stty size < /dev/tty; exec sleep 600"
    process = await box.start(script, terminal=Terminal(rows=30))
    await box.expect(process, b"30 80\r\n")
    await box.guest.resize(process, Terminal(rows=50, columns=132))
    await box.guest.write_input(process, b"\n")
    await box.expect(process, b"50 132\r\n")
    await box.guest.write_input(process, b"\x03")
    assert (await box.collect(process)).outcome.signal == signal.SIGINT


async def test_a_terminal_gives_end_of_file_and_all_of_its_output(box):
    process = await box.start("cat > /dev/null; seq 20000 >&2", terminal=Terminal())
    await box.guest.write_input(process, b"half a line", close=True)
    result = await box.collect(process)
    assert result.stdout == b"half a line" + b"".join(b"%d\r\n" % n for n in range(1, 20001))


async def test_a_repeated_signal_is_sent_once(box):
    # It spins, since the shell misses a signal that comes just before it blocks in `read`.
    script = "trap 'echo one' USR1; trap exit USR2; echo ready; while :; do :; done"
    process = await box.start(script)
    await box.expect(process, b"ready")
    await box.guest.signal(process, signal.SIGUSR1, request_id="same")
    await box.expect(process, b"one")
    await box.guest.signal(process, signal.SIGUSR1, request_id="same")
    await box.run(["true"])
    await box.guest.signal(process, signal.SIGUSR2)
    assert (await box.collect(process)).stdout == b"ready\none\n"


async def test_the_agent_keeps_nothing_of_finished_commands(box):
    count = "ls /proc/1/fd /sys/fs/cgroup | wc -l"
    before = int(await box.text(count, user="root"))
    for _ in range(12):
        await box.run(["true"], terminal=Terminal())
        await box.run(["true"], stdin=True)
        with pytest.raises(ServiceError):
            await box.start(["nope"], stdin=True)
    assert int(await box.text(count, user="root")) <= before + 4
