"""What the OpenAI Agents SDK does with a sandbox, with no model. It runs in that SDK's environment.

The argument names a scenario, and any others are passed to it.
"""

import asyncio
import io
import sys
import urllib.request
from pathlib import Path

import e2b
import e2b_code_interpreter
from agents.extensions.sandbox.e2b import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import LocalSnapshotSpec, Manifest
from agents.sandbox.entries import Dir, File
from agents.sandbox.manifest import Environment

client = E2BSandboxClient()


def same(found, expected):
    assert found == expected, f"{found!r} is not {expected!r}"


async def create(sandbox_type="e2b", **options):
    """A session, which starts in `async with`, and is saved and shut down at its end."""
    manifest = Manifest(
        entries={"src": Dir(children={"hello.py": File(content=b"print('hello')\n")})},
        environment=Environment(value={"ANSWER": "42"}),
    )
    return await client.create(
        manifest=manifest,
        snapshot=LocalSnapshotSpec(base_path=Path.cwd()),
        options=E2BSandboxClientOptions(sandbox_type, **options),
    )


async def resume(session):
    """As another process would, from the stored state."""
    stored = client.serialize_session_state(session.state)
    return await client.resume(client.deserialize_session_state(stored))


async def text(session, command):
    result = await session.exec(command)
    assert result.ok(), result.stderr
    return result.stdout.decode()


async def state_of(session):
    try:
        return (await e2b.AsyncSandbox.get_info(session.state.sandbox_id)).state.value
    except e2b.NotFoundException:
        return "deleted"


async def a_workspace_is_made_used_saved_and_restored():
    async with await create() as first:
        same(await text(first, "python src/hello.py; echo $ANSWER $PWD"), "hello\n42 /workspace\n")
        failed = await first.exec("echo bad >&2; exit 3")
        same((failed.exit_code, failed.stderr), (3, b"bad\n"))
        await first.write(Path("out/data"), io.BytesIO(b"\0\xff"))
        await text(first, "printf more >> out/data")
        same([Path(entry.path).name for entry in await first.ls("out")], ["data"])

        update = await first.pty_exec_start("read n; echo $((n * 7))x", tty=True, yield_time_s=0.25)
        seen, keys = update.output, "6\n"
        while b"42x" not in seen:
            update = await first.pty_write_stdin(session_id=update.process_id, chars=keys)
            seen, keys = seen + update.output, ""
    await client.delete(first)
    same(await state_of(first), "deleted")

    killed = first.state.sandbox_id
    async with await resume(first) as second:
        assert second.state.sandbox_id != killed
        same((await second.read(Path("out/data"))).read(), b"\0\xffmore")
    same(await state_of(second), "deleted")


async def a_sandbox_pauses_on_exit_and_resumes_with_its_memory():
    async with await create(pause_on_exit=True) as first:
        await text(first, "echo kept > /dev/shm/note")
    same(await state_of(first), "paused")
    async with await resume(first) as second:
        same(await text(second, "cat /dev/shm/note; python src/hello.py"), "kept\nhello\n")
    same(await e2b.AsyncSandbox.kill(second.state.sandbox_id), True)


async def an_exposed_port_answers(sandbox_type):
    async with await create(sandbox_type, exposed_ports=(8000,)) as session:
        await session.pty_exec_start("python -m http.server 8000", yield_time_s=0.25)
        await text(session, "until nc -z localhost 8000; do sleep 0.2; done")
        url = (await session.resolve_exposed_port(8000)).url_for("http")
        with urllib.request.urlopen(f"{url}src/hello.py", timeout=60) as answer:
            same(answer.read(), b"print('hello')\n")
        if sandbox_type == "e2b_code_interpreter":
            box = await e2b_code_interpreter.AsyncSandbox.connect(session.state.sandbox_id)
            same((await box.run_code("6 * 7")).text, "42")


async def an_exposed_port_names_the_setting_that_it_needs():
    (error,) = await asyncio.gather(create(exposed_ports=(8000,)), return_exceptions=True)
    assert "SANDMESH_E2B_PUBLIC_PORTS" in str(error), error


asyncio.run(globals()[sys.argv[1]](*sys.argv[2:]))
