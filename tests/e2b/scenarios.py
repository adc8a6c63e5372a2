"""What a user does with the E2B SDK. `sdk_process` runs this, and sends it scenarios' names.

Each is written once for both of the SDK's forms: `got` awaits what the async one returns.
"""

import asyncio
import contextlib
import importlib.metadata
import inspect
import io
import json
import secrets
import sys
import time
import traceback
import urllib.error
import urllib.request
from datetime import UTC, datetime, timedelta

import e2b

VERSION, KIND = sys.argv[1:]
ASYNC, CURRENT = KIND == "async", VERSION != "2.45.0"
Sandbox = e2b.AsyncSandbox if ASYNC else e2b.Sandbox
METADATA = {"note": "a&b=c 100%", "user:id": "é=" * 2000, "a b=c": ""}
RUN = secrets.token_hex(4)
ALL_BYTES = bytes(range(256))
made = []


async def got(value):
    return await value if inspect.isawaitable(value) else value


async def create(*arguments, metadata=(), **options):
    labels = {"run": RUN, **dict(metadata)}
    made.append(await got(Sandbox.create(*arguments, metadata=labels, **options)))
    return made[-1]


async def text(box, command, **options):
    return (await got(box.commands.run(command, **options))).stdout


async def until(condition):
    deadline = time.monotonic() + 60
    while not await got(condition()):
        assert time.monotonic() < deadline, "the condition never held"
        await asyncio.sleep(0.1)


async def listed(**query):
    query["metadata"] = {"run": RUN, **query.get("metadata", {})}
    pages, found = Sandbox.list(e2b.SandboxQuery(**query), limit=1), []
    while pages.has_next:
        found += [info.sandbox_id for info in await got(pages.next_items())]
    return found


async def seconds_left(box):
    return ((await got(box.get_info())).end_at - datetime.now(UTC)).total_seconds()


@contextlib.contextmanager
def raises(kind, saying=""):
    try:
        yield (caught := [])
    except kind as error:
        if saying not in str(error):
            raise
        caught.append(error)
    else:
        raise AssertionError(f"nothing raised {kind.__name__}")


def same(found, expected):
    assert found == expected, f"{found!r:.500} is not {expected!r:.500}"


def fetch(url, **options):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, **options), timeout=60) as answer:
            return answer.status, answer.read()
    except urllib.error.HTTPError as error:
        return error.code, error.read()


async def a_sandbox_is_described_listed_and_given_more_time(box):
    info = await got(box.get_info())
    same((info.state, info.template_id, info.cpu_count), ("running", "base", 1))
    same(info.metadata, {"run": RUN, **METADATA})
    assert await got(box.is_running())
    same(await listed(metadata=METADATA), [box.sandbox_id])
    same(await listed(metadata={"note": "other"}), [])
    same(await listed(state=[e2b.SandboxState.PAUSED]), [])
    await got(box.set_timeout(5000))
    assert 4900 < await seconds_left(box) <= 5000
    again = await got(Sandbox.connect(box.sandbox_id, timeout=100))
    assert await seconds_left(box) > 4900
    await got(box.connect(timeout=9000))
    assert await seconds_left(box) > 8900
    same(await text(again, "echo $GREETING"), "hello\n")


async def metrics_are_measured(box):
    *_, now = await got(box.get_metrics())
    same((now.cpu_count, now.mem_total, now.disk_total), (1, 512 << 20, 4096 << 20))
    assert 0 < now.mem_used < now.mem_total
    assert 0 < now.disk_used < now.disk_total
    assert 0 <= now.cpu_used_pct <= 100
    same(await got(box.get_metrics(end=datetime.now(UTC) - timedelta(hours=1))), [])


async def network_rules_are_set_and_replaced(box):
    same((await got(box.get_info())).allow_internet_access, True)
    await got(box.update_network({"allow_out": ["*.allowed.test"], "deny_out": [e2b.ALL_TRAFFIC]}))
    info = await got(box.get_info())
    same(info.allow_internet_access, False)
    same((info.network["allow_out"], info.network["deny_out"]), (["*.allowed.test"], ["0.0.0.0/0"]))
    await got(box.update_network({"allow_internet_access": False}))
    same((await got(box.get_info())).network["allow_out"], [])


async def a_command_gives_its_output_and_its_status(box):
    seen = []
    command = "echo $A é $PWD $USER; echo bad >&2"
    options = {"envs": {"A": "1"}, "cwd": "/etc", "user": "root", "on_stdout": seen.append}
    result = await got(box.commands.run(command, **options))
    same((result.stdout, result.stderr, result.exit_code), ("1 é /etc root\n", "bad\n", 0))
    same("".join(seen), result.stdout)
    with raises(e2b.CommandExitException) as caught:
        await text(box, "echo $PWD; exit 3")
    same((caught[0].exit_code, caught[0].stdout), (3, "/home/user\n"))
    with raises(e2b.InvalidArgumentException, "cwd '/nowhere' does not exist"):
        await text(box, "true", cwd="/nowhere")


async def a_background_command_is_listed_fed_rejoined_and_killed(box):
    cat = await got(box.commands.run("cat", background=True, stdin=True))
    same([(each.pid, each.args[-1]) for each in await got(box.commands.list())], [(cat.pid, "cat")])
    await got(cat.disconnect())
    rejoined = await got(box.commands.connect(cat.pid))
    await got(box.commands.send_stdin(cat.pid, "one "))
    if CURRENT and ASYNC:
        async with box.commands.stream_input(cat.pid) as typing:
            await typing.send("t")
            await typing.send(b"wo")
    elif CURRENT:
        box.commands.stream_input(cat.pid, ["t", b"wo"])
    await got(box.commands.close_stdin(cat.pid))
    same((await got(rejoined.wait())).stdout, "one two" if CURRENT else "one ")

    sleeper = await got(box.commands.run("sleep 1000", background=True))
    same(await got(sleeper.kill()), True)
    with raises(e2b.CommandExitException, "-1"):
        await got(sleeper.wait())
    same(await got(sleeper.kill()), False)
    with raises(e2b.CommandExitException, "-1"):
        await got((await got(box.commands.connect(sleeper.pid))).wait())
    with raises(e2b.NotFoundException):
        await got(box.commands.connect(999_999))


async def a_timeout_ends_the_command_too(box):
    async def none_runs():
        return not await got(box.commands.list())

    with raises(e2b.TimeoutException):
        await text(box, "sleep 1000", timeout=0.5)
    await until(none_runs)


async def a_terminal_takes_keys_and_a_new_size(box):
    seen = []
    size, options = e2b.PtySize(rows=24, cols=80), {"on_data": seen.append} if ASYNC else {}
    terminal = await got(box.pty.create(size, envs={"A": "6"}, **options))
    await got(terminal.disconnect())
    terminal = await got(box.pty.connect(terminal.pid, **options))
    await got(box.pty.resize(terminal.pid, e2b.PtySize(rows=31, cols=97)))
    await got(box.pty.send_stdin(terminal.pid, b"stty size; echo $((A * 7))x; exit 0\n"))
    await got(terminal.wait() if ASYNC else terminal.wait(on_pty=seen.append))
    assert b"31 97\r\n42x" in b"".join(seen), seen


async def files_are_written_and_read_in_every_form(box):
    files = box.files
    written = await got(files.write("new/é +%.txt", "héllo"))
    same((written.path, written.type), ("/home/user/new/é +%.txt", e2b.FileType.FILE))
    same(await got(files.read(written.path)), "héllo")
    await got(
        files.write_files([{"path": 'new/"a"', "data": ALL_BYTES}, {"path": "new/b", "data": ""}])
    )
    same(await got(files.read('new/"a"', format="bytes")), ALL_BYTES)
    same(await got(files.read("new/b")), "")
    large = ALL_BYTES * 3000
    await got(files.write("new/large", io.BytesIO(large), gzip=True))
    stream = await got(files.read("new/large", format="stream", gzip=True))
    same(b"".join([chunk async for chunk in stream] if ASYNC else stream), large)
    with raises(e2b.FileNotFoundException):
        await got(files.read("absent"))
    await got(files.write("/root/mine", "x", metadata={"Kind": "note"}))
    info = await got(files.get_info("mine", user="root"))
    same((info.owner, info.metadata), ("user", {"kind": "note"}))


async def entries_are_made_listed_moved_and_removed(box):
    files = box.files
    same([await got(files.make_dir("/tmp/tree/deep")) for _ in range(2)], [True, False])
    await got(files.write("/tmp/tree/deep/a", "123"))
    moved = await got(files.rename("/tmp/tree/deep/a", "/tmp/tree/deep/b"))
    same((moved.name, moved.size, moved.mode, moved.owner), ("b", 3, 0o644, "user"))
    same((await got(files.get_info("/tmp/tree"))).permissions, "drwxr-xr-x")
    same([entry.name for entry in await got(files.list("/tmp/tree"))], ["deep"])
    deeper = [(entry.name, entry.type) for entry in await got(files.list("/tmp/tree", depth=2))]
    same(deeper, [("deep", e2b.FileType.DIR), ("b", e2b.FileType.FILE)])
    same((await got(files.get_info("/bin"))).symlink_target, "/usr/bin")
    await got(files.remove("/tmp/tree"))
    same(await got(files.exists("/tmp/tree")), False)


async def a_watch_reports_changes(box):
    events = []

    def seen():
        events.extend([] if ASYNC else watch.get_new_events())
        return {(event.type.value, event.name): event.entry for event in events}

    await got(box.files.make_dir("/tmp/watched/below"))
    options = {"recursive": True, "include_entry": True}
    options |= {"on_event": events.append} if ASYNC else {}
    watch = await got(box.files.watch_dir("/tmp/watched", **options))
    await got(box.files.write("/tmp/watched/below/a", "123"))
    await until(lambda: ("write", "below/a") in seen())
    same(seen()["write", "below/a"].size, 3)
    await got(box.files.rename("/tmp/watched/below/a", "/tmp/watched/b"))
    await got(box.files.remove("/tmp/watched/b"))
    await until(lambda: {("rename", "below/a"), ("create", "b"), ("remove", "b")} <= seen().keys())
    await got(watch.stop())
    with raises(e2b.FileNotFoundException):
        await got(box.files.watch_dir("/tmp/absent", **options))


async def a_signed_url_opens_one_file_for_one_purpose(box):
    upload = box.upload_url("/tmp/signed", use_signature_expiration=600)
    download = box.download_url("/tmp/signed")
    same(
        fetch(upload, data=b"by URL", headers={"content-type": "application/octet-stream"})[0], 200
    )
    same(fetch(download), (200, b"by URL"))
    same(fetch(upload)[0], 401)
    same(fetch(download, data=b"changed")[0], 401)
    same(fetch(download.replace("signed", "other"))[0], 401)
    same(fetch(f"{download}&username=root")[0], 401)
    same(fetch(box.download_url("/tmp/signed", use_signature_expiration=-10))[0], 401)


async def what_is_unsupported_says_so(box):
    for attempt in (
        lambda: create(mcp={"duckduckgo": {}}, template="base"),
        lambda: create(volume_mounts={"/mnt": "data"}),
        lambda: create(mcp={"duckduckgo": {}}),
        lambda: create("desktop"),
        lambda: (e2b.AsyncVolume if ASYNC else e2b.Volume).list(),
    ):
        with raises(Exception, "Sandmesh does not support"):
            await got(attempt())
    with raises(e2b.SandboxException, "built-in"):
        await got(Sandbox.delete_snapshot("base"))
    with raises(e2b.SandboxException, "absent"):
        await create("absent")
    with raises(e2b.AuthenticationException):
        await create(api_key="e2b_" + "0" * 64)


async def a_pause_keeps_memory_for_forks_snapshots_and_a_connect(box):
    await got(box.files.write("/dev/shm/kept", "in memory"))
    cat = await got(box.commands.run("cat", background=True, stdin=True, timeout=0))
    await got(cat.disconnect())
    same([await got(box.pause()) for _ in range(2)], [True, False])
    same(await listed(state=[e2b.SandboxState.PAUSED]), [box.sandbox_id])
    same(await got(box.is_running()), False)
    with raises(e2b.SandboxException, "suspended"):
        await text(box, "true")

    [child] = await got(box.fork(timeout=700))
    made.append(child)
    assert 600 < await seconds_left(child) <= 700
    snapshot = await got(box.create_snapshot(name=f"kept-{RUN}"))
    same(await got(box.list_snapshots().next_items()), [snapshot])
    same(await got(Sandbox.list_snapshots(name=f"kept-{RUN}").next_items()), [snapshot])
    copy = await create(snapshot.names[0] if ASYNC else snapshot.snapshot_id)
    same(
        [await got(Sandbox.delete_snapshot(snapshot.snapshot_id)) for _ in range(2)], [True, False]
    )
    same(await listed(), [copy.sandbox_id, child.sandbox_id, box.sandbox_id])

    await got(box.connect())
    for each in (box, child, copy):
        same(await got(each.files.read("/dev/shm/kept")), "in memory")
        same(await got(each.commands.kill(cat.pid)), True)
    sleeper = await got(child.commands.run("sleep 1000", background=True))
    same([await got(child.kill()) for _ in range(2)], [True, False])
    with raises(e2b.SandboxException, "sandbox was killed or reached its end of life"):
        await got(sleeper.wait())
    same(await got(child.is_running()), False)
    with raises(e2b.SandboxNotFoundException):
        await got(Sandbox.connect(child.sandbox_id))
    # Not "the file is missing", which would read as `False`.
    with raises(e2b.SandboxException, "sandbox"):
        await got(child.files.exists("/"))

    await got(copy.set_timeout(1))

    async def is_gone():
        return copy.sandbox_id not in await listed()

    await until(is_gone)


async def a_timeout_can_pause_and_use_can_resume(box):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    options = {"lifecycle": lifecycle, "idempotency_key": RUN, "timeout": 1}
    parked = await create(**options)
    same((await create(**options)).sandbox_id, parked.sandbox_id)
    await until(lambda: listed(state=[e2b.SandboxState.PAUSED]))
    with raises(e2b.SandboxNotFoundException):
        await got(parked.set_timeout(300))
    same(await text(parked, "echo awake"), "awake\n")
    assert 200 < await seconds_left(parked) <= 300
    await got(parked.files.write("/dev/shm/dropped", ""))
    await got(parked.files.write("kept", ""))
    await got(parked.pause(keep_memory=False))
    with raises(e2b.SandboxException, "no memory"):
        await text(parked, "true")
    await got(parked.connect())
    same(
        [await got(parked.files.exists(path)) for path in ("kept", "/dev/shm/dropped")],
        [True, False],
    )


async def a_disk_boots_without_its_memory(box):
    async def has(each):
        return [await got(each.files.exists(path)) for path in ("kept", "/dev/shm/dropped")]

    async def is_paused():
        return (await got(first.get_info())).state == "paused"

    first = await create(lifecycle={"on_timeout": {"action": "pause", "keep_memory": False}})
    await text(first, "touch kept /dev/shm/dropped")
    snapshot = await got(first.create_snapshot(mode="filesystem"))
    same(await has(first), [True, True])
    copy = await create(snapshot.snapshot_id)
    same(await has(copy), [True, False])
    await got(Sandbox.delete_snapshot(snapshot.snapshot_id))

    await got(first.set_timeout(0))
    await until(is_paused)
    await got(first.connect())
    same(await has(first), [True, False])

    await text(copy, "touch /dev/shm/dropped")
    await got(copy.pause())
    with raises(e2b.SandboxException, "another size"):
        await got(copy.connect(on_resume={"memory_mb": 384}))
    await got(copy.connect(on_resume={"action": "reboot", "memory_mb": 384}))
    same((await has(copy), (await got(copy.get_info())).memory_mb), ([True, False], 384))


async def only_the_allowed_site_answers(box):
    async def reached():
        loop = (
            "for s in allowed blocked; do curl -fsm 20 -o /dev/null http://$s.test && echo $s; done"
        )
        return (await text(limited, f"{loop}; true")).split()

    limited = await create(network={"allow_out": ["allowed.test"], "deny_out": [e2b.ALL_TRAFFIC]})
    same(await reached(), ["allowed"])
    await got(
        limited.update_network({"allow_out": ["blocked.test"], "allow_internet_access": False})
    )
    same(await reached(), ["blocked"])


async def header_rules_follow_a_sandbox(box):
    """Each request's path names its step, for the test that judges them at the site."""

    def rules(version):
        headers = {"Authorization": f"Bearer rule-token-{version}", "X-Debug": "1"}
        return {"api.test": [{"transform": {"headers": headers}}]}

    async def visit(each, step, site="api"):
        curl = f"curl -fsSim 60 -H 'Authorization: mine' 'https://{site}.test/reflect?{step}'"
        assert "rule-token" not in await text(each, f"{curl}; env")

    sites = {"allow_out": ["api.test", "allowed.test"], "deny_out": [e2b.ALL_TRAFFIC]}
    ruled = await create(network=sites | {"rules": rules(1)})
    await visit(ruled, "created")
    await visit(ruled, "elsewhere", "allowed")
    shown = (await got(ruled.get_info())).network["rules"]
    assert "rule-token" not in str(shown)
    await got(ruled.update_network(sites | {"rules": shown}))
    await got(ruled.pause())
    await got(ruled.connect())
    await visit(ruled, "resumed")
    [child] = await got(ruled.fork())
    made.append(child)
    await got(ruled.update_network(sites | {"rules": rules(2)}))
    await visit(child, "forked")
    await visit(ruled, "updated")
    await got(child.update_network(sites))
    await visit(child, "cleared")


async def main():
    same(importlib.metadata.version("e2b"), VERSION)
    box = await create(timeout=900, envs={"GREETING": "hello"}, metadata=METADATA)
    while name := (await asyncio.to_thread(sys.stdin.readline)).strip():
        failure = ""
        try:
            await globals()[name](box)
        except Exception:
            failure = traceback.format_exc()
        while len(made) > 1:
            await got(made.pop().kill())
        print(json.dumps(failure), flush=True)
    await got(box.kill())


asyncio.run(main())
