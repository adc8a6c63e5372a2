"""`sandmesh mcp`, driven over stdio by the official client."""

import asyncio
import base64
import itertools
import json
import re
import signal
import subprocess
import sys

import mcp
import pytest

from sandmesh.cli import main
from sandmesh.mcp import limits, text
from sandmesh.mcp.calls import Calls
from sandmesh.mcp.tools import TOOLS, commands
from sandmesh.records import Chunk
from sandmesh_checks.harness.waiting import wait_until
from tests.mcp_server.model import COMMAND
from tests.support.programs import ROOT

PAGE = 1000


@pytest.fixture
def key(operator):
    created = operator.keys.create(scopes=["read", "write", "exec"])
    yield created
    operator.keys.revoke(created.id)


async def test_a_model_creates_writes_runs_forks_and_deletes(serve, stack, client, labels, key):
    env = {"SANDMESH_URL": stack.url, "SANDMESH_API_KEY": key.secret}
    async with serve("--env=WHO=world", mode="legacy", env=env) as model:
        offered = (await model.session.list_tools()).tools
        manual = (ROOT / "docs/mcp.md").read_text()
        for tool in offered:
            (row,) = re.findall(rf"^\| `{tool.name}` \|(.*?)\|", manual, re.M)
            assert set(re.findall(r"`(\w+)`", row)) == set(tool.input_schema["properties"])
            assert tool.description
        with pytest.raises(mcp.MCPError, match="run_command") as unknown:
            await model.session.call_tool("run", {})
        assert unknown.value.error.code == -32602

        created = await model("create_sandbox")
        box = created["sandbox_id"]
        assert created["network_allows"] == []
        script = "echo hello $WHO; sleep 0.2; echo é >&2; exit 3\n"
        await model("write_file", sandbox_id=box, path="new/a b.sh", content=script)
        ran = await model.run(box, "sh 'a b.sh'", cwd="/home/user/new")
        assert (ran["exit_code"], ran["output"], "note" in ran) == (3, "hello world\né\n", False)

        await model.run(box, "sleep 4242 > log 2>&1 &")
        (child,) = (await model("fork_sandbox", sandbox_id=box))["sandbox_ids"]
        await model("delete_sandbox", sandbox_id=box)
        assert [each.id for each in client.list(labels=labels)] == [child]
        assert (await model("read_file", sandbox_id=child, path="new/a b.sh"))["content"] == script
        assert (await model.run(child, "pgrep -x sleep"))["exit_code"] == 0
        assert "absent" in await model.refused("read_file", sandbox_id=child, path="absent")
    wait_until(lambda: not client.list(labels=labels), "the server to delete its sandboxes")


async def test_no_tool_widens_the_policy_or_reaches_another_sandbox(serve, client, labels):
    with client.create(alias=f"other-{labels['test']}") as other:
        process = other.start(["echo", "private"])
        async with serve("--allow=allowed.test:22", "--max-sandboxes=2") as model:
            for arguments in ({"allow": ["blocked.test"]}, {"allow_public": True}, {"policy": "a"}):
                assert "not permitted" in await model.refused("create_sandbox", **arguments)
            samples = {"process_id": process.id, "checkpoint_id": "snp_other"}
            for name, tool in itertools.product((other.id, other.alias), TOOLS.values()):
                if "sandbox_id" in tool.model_fields:
                    required = tool.model_json_schema()["required"]
                    arguments = {each: samples.get(each, "a") for each in required}
                    refusal = await model.refused(tool.name, **arguments | {"sandbox_id": name})
                    assert "you have no sandbox with that id" in refusal

            calls = [model.session.call_tool("create_sandbox", {}) for _ in range(5)]
            made = [each for each in await asyncio.gather(*calls) if not each.is_error]
            box, spare = (each.structured_content["sandbox_id"] for each in made)
            assert made[0].structured_content["network_allows"] == ["allowed.test:22"]
            assert spare in await model.refused("fork_sandbox", sandbox_id=box)
            await model("delete_sandbox", sandbox_id=spare)
            (child,) = (await model("fork_sandbox", sandbox_id=box))["sandbox_ids"]

            policies = [each.info.network_policy for each in client.list(labels=labels)]
            assert [(list(p.allow), p.allow_public) for p in policies] == [
                (["allowed.test:22"], False)
            ] * 2
            denied = await model.run(child, "getent ahostsv4 blocked.test")
            assert denied["network_denied"] == ["blocked.test"]
            await model.refused("read_output", sandbox_id=box, process_id=process.id)
        assert other.state == "running"


async def test_long_binary_and_endless_output_is_bounded_and_all_of_it_can_be_read(serve):
    async with serve(f"--max-output={PAGE}", "--max-timeout=2m") as model:
        box = await model.create()
        whole = "".join(f"€{number}\n" for number in range(1, 701))
        ran = await model.run(box, "seq -f '€%g' 700 | tee long")
        assert len((ran["output"] + ran["output_end"]).encode()) <= PAGE
        assert whole.endswith(ran["output_end"])
        offset = int(re.search(r"read_output .* offset=(\d+)", ran["note"])[1])
        rest = await model.pages(
            "read_output", offset, sandbox_id=box, process_id=ran["process_id"]
        )
        assert ran["output"] + "".join(rest) == whole
        assert "".join(await model.pages("read_file", sandbox_id=box, path="long")) == whole
        past = await model(
            "read_output", sandbox_id=box, process_id=ran["process_id"], offset=10**9
        )
        assert past["content"] == ""

        noise = bytes(range(256)) * 6
        binary = {"sandbox_id": box, "encoding": "base64"}
        await model(
            "write_file", path="noise", content=base64.encodebytes(noise).decode(), **binary
        )
        ran = await model.run(box, "cat noise")
        assert "base64" in ran["note"]
        assert not re.search("[\0\033\r]", ran["output"])
        for tool, source in (
            ("read_file", {"path": "noise"}),
            ("read_output", {"process_id": ran["process_id"]}),
        ):
            pages = await model.pages(tool, **source, **binary)
            assert b"".join(map(base64.b64decode, pages)) == noise
        assert "base64" in await model.refused("write_file", path="noise", content="?", **binary)

        endless = await model.run(box, "yes", timeout_seconds=1)
        assert (endless["outcome"], endless["exit_code"]) == ("timed_out", None)
        assert len(endless["output"] + endless["output_end"]) <= PAGE
        too_long = {"sandbox_id": box, "command": "true", "timeout_seconds": 121}
        assert "at most 120" in await model.refused("run_command", **too_long)


def test_a_signal_deletes_the_sandboxes_although_the_input_stays_open(stack, client, labels):
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "a", "version": "1"},
    }
    command = ["env", "--default-signal", *COMMAND, f"--label=test={labels['test']}"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=stack.env, **pipes) as server:
        for message in (
            {"id": 1, "method": "initialize", "params": hello},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": {"name": "create_sandbox"}},
        ):
            print(json.dumps({"jsonrpc": "2.0", **message}), file=server.stdin, flush=True)
            if "id" in message:
                assert "result" in json.loads(server.stdout.readline())
        (box,) = client.list(labels=labels)
        assert box.info.lifecycle.expire_time
        server.terminate()
        assert server.wait(60) == 128 + signal.SIGTERM
    assert client.list(labels=labels) == []


def test_a_bad_rule_stops_it_at_the_start(capsys):
    assert main(["mcp", "--allow", "two words"]) == 1
    assert "two words" in capsys.readouterr().err


def test_a_plain_install_is_told_of_the_extra(capsys, monkeypatch):
    monkeypatch.delitem(sys.modules, "sandmesh.mcp.server", raising=False)
    monkeypatch.setitem(sys.modules, "mcp", None)
    assert main(["mcp"]) == 1
    assert "[mcp] extra" in capsys.readouterr().err


async def test_a_guest_that_ignores_the_timeout_does_not_hold_the_call(monkeypatch):
    class FakeStuckProcess:
        id, kills = "prc_stuck", 0

        async def output(self):
            yield Chunk(b"so far", "stdout", 0)
            await asyncio.Future()

        async def kill(self):
            self.kills += 1
            await asyncio.Future()

    monkeypatch.setattr(limits, "TIMEOUT_GRACE_SECONDS", 0.01)
    process, calls = FakeStuckProcess(), Calls(60)
    call = calls.start(
        {}, lambda call: commands.follow(process, call, text.Excerpt(PAGE), 0.01), stoppable=True
    )
    answer = await call.task
    assert (answer["outcome"], answer["output"], process.kills) == ("timed_out", "so far", 1)
