"""A call outlives its client's patience, and can be waited for, found and stopped."""

import asyncio

import mcp
import pytest

from sandmesh import CapacityError, NotFoundError
from sandmesh.mcp import limits
from sandmesh.mcp.calls import Calls
from sandmesh_checks.harness.waiting import async_wait_until
from tests.ports.python_image import python_image
from tests.templates.registry import registry

__all__ = ["registry"]

GATED = "echo begun; until [ -e {0} ]; do sleep 0.1; done; echo ended".format


async def answer_to(model, call_id, until=lambda answer: answer["outcome"] != "running"):
    async with asyncio.timeout(120):
        while not until(answer := await model("wait_call", call_id=call_id)):
            pass
    return answer


@pytest.mark.parametrize("mode", ["auto", pytest.param("legacy", marks=pytest.mark.slow)])
async def test_a_long_command_reports_progress_and_can_be_stopped(serve, client, mode):
    async with serve("--answer-within=400ms", mode=mode) as model:
        box = (await model.settled("create_sandbox"))["sandbox_id"]
        heard = []

        async def hear(progress, total, message):
            heard.append((progress, message))

        arguments = {"sandbox_id": box, "command": GATED("a")}
        result = await model.session.call_tool("run_command", arguments, progress_callback=hear)
        first = result.structured_content["call_id"]
        await answer_to(model, first, lambda answer: answer.get("output") == "begun\n")
        await model.session.call_tool("wait_call", {"call_id": first}, progress_callback=hear)
        assert heard[-1][1] == "begun"
        assert sorted(set(heard)) == heard

        stopped = await model.settled("stop_call", call_id=first)
        assert (stopped["outcome"], stopped["output"]) == ("stopped", "begun\n")
        process = client.get(box).process(stopped["process_id"])
        await async_wait_until(lambda: process.refresh().outcome, "its end")
        assert process.info.outcome.kind == "signaled"
        assert await model("list_calls") == {"calls": []}


@pytest.mark.parametrize("timeout", [None, pytest.param(5, marks=pytest.mark.slow)])
async def test_a_command_outlives_a_client_that_gives_up_and_can_be_found(serve, client, timeout):
    async with serve() as model:
        box = client.get(await model.create())
        arguments = {"sandbox_id": box.id, "command": GATED("a")}
        request = asyncio.create_task(model.session.call_tool("run_command", arguments, timeout))
        await async_wait_until(box.processes, "the command")
        # Either way the client sends a cancellation, as the TypeScript one does at its timeout.
        if timeout is None:
            request.cancel()
        with pytest.raises(mcp.MCPError if timeout else asyncio.CancelledError):
            await request
        async with asyncio.timeout(60):
            while "unanswered_calls" not in (listed := await model("list_calls")):
                pass
        (call,) = listed["calls"]
        assert listed["unanswered_calls"] == [call]
        assert (call["command"], call["running"]) == (GATED("a"), True)
        box.files.write("a", "")
        ended = await answer_to(model, call["call_id"])
        assert (ended["exit_code"], ended["output"]) == (0, "begun\nended\n")


@pytest.mark.slow
async def test_cells_and_shell_calls_wait_their_turn_and_keep_their_state_when_stopped(serve):
    async with serve("--answer-within=400ms") as model:
        box = (await model.settled("create_sandbox"))["sandbox_id"]
        for tool, text, more in (
            ("run_in_shell", "command", {}),
            ("run_code", "code", {"language": "bash"}),
        ):
            more["sandbox_id"] = box
            await model.settled(tool, **{text: "kept=yes"}, **more)
            running = await model(tool, **{text: GATED("never")}, **more)
            queued = await model(tool, **{text: "echo $kept"}, **more)
            await answer_to(model, running["call_id"], lambda a: a.get("output") == "begun\n")
            stopped = await model.settled("stop_call", call_id=running["call_id"])
            assert (stopped["outcome"], stopped["output"]) == ("stopped", "begun\n")
            assert (await answer_to(model, queued["call_id"]))["output"] == "yes\n"


@pytest.mark.slow
async def test_the_first_use_of_an_image_reports_its_build(serve, client, registry, tmp_path):
    image = registry.push("team/mcp", "1", python_image(tmp_path / "scratch"))
    (tmp_path / "password").write_text(registry.login[1])
    login = f"--username={registry.login[0]}", f"--password-file={tmp_path}/password"
    heard = set()

    async def hear(progress, total, message):
        heard.add(message)

    async with serve("--answer-within=1s", f"--image={image}", *login) as model:
        call = model.session.call_tool
        answer = (await call("create_sandbox", {}, progress_callback=hear)).structured_content
        assert answer["outcome"] == "running"
        while "call_id" in answer:
            result = await call("wait_call", {"call_id": answer["call_id"]}, progress_callback=hear)
            answer = result.structured_content
        assert heard - {"Still running"}
        ran = await model.settled("run_command", sandbox_id=answer["sandbox_id"], command="echo a")
        assert ran["output"] == "a\n"
        await model.settled("delete_sandbox", sandbox_id=answer["sandbox_id"])
    client.templates.delete(answer["template"])


async def test_calls_are_bounded_and_an_answer_that_nobody_has_had_is_kept_longest():
    calls, gate = Calls(60), asyncio.Event()

    async def work(call):
        await gate.wait()
        return {"of": call.id}

    running = [calls.start({}, work, stoppable=False) for _ in range(limits.MAX_RUNNING_CALLS)]
    with pytest.raises(CapacityError, match="list_calls"):
        calls.start({}, work, stoppable=False)
    running[0].stop()
    gate.set()
    await calls.wait_for_all()
    await calls.start({}, work, stoppable=False).task
    assert set(running) < set(calls.unanswered())
    for call in running[1:]:
        call.reply()
    await calls.start({}, work, stoppable=False).task
    with pytest.raises(NotFoundError):
        calls.get(running[1].id)
    assert calls.get(running[0].id).reply().answer == {"of": running[0].id}
