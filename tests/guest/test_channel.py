"""The worker's side against an agent that is cut off, slow or hostile, and against a full disk."""

import asyncio
import errno

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import GuestFault, limits, output_log
from tests.guest.commands import collect, command
from tests.guest.fake_agent import frame


def output(process_id, offset, data) -> bytes:
    return frame(output=wire.Output(process_id=process_id, offset=offset, data=data))


def ended(process_id, **fields) -> bytes:
    return frame(ended=wire.Ended(process_id=process_id, **fields))


HOSTILE = {
    "noise": lambda _: b"GET / HTTP/1.1\r\n",
    "not protobuf": lambda _: framing.encode(b"\xff\xff\xff"),
    "empty frame": lambda _: frame(),
    "unasked marker": lambda _: framing.MARKER,
    "second welcome": lambda _: frame(welcome=wire.Welcome()),
    "far offset": lambda process: output(process, 1 << 63, b"x"),
    "no output": lambda process: output(process, 0, b""),
    "huge output": lambda process: output(process, 0, bytes(framing.MAX_CHUNK_BYTES + 1)),
    "early outcome": lambda process: ended(process, output_size=9, exit_code=0),
    "no outcome": ended,
    "exit code": lambda process: ended(process, exit_code=1 << 31),
    "signal": lambda process: ended(process, signal=65),
    "pid": lambda process: frame(started=wire.Started(process_id=process, pid=-1)),
}


@pytest.mark.parametrize("name", HOSTILE)
async def test_garbage_is_a_fault_that_ends_waiting_calls(agent, name):
    await agent.greet()
    process = await agent.start()
    waiting = asyncio.create_task(agent.guest.flush())
    await agent.send(HOSTILE[name](process))
    with pytest.raises(GuestFault):
        await agent.task
    with pytest.raises(ServiceError) as caught:
        await waiting
    assert caught.value.reason is Reason.GUEST_FAILED


async def test_a_guests_ids_make_no_files_and_its_text_is_made_safe(agent, tmp_path):
    await agent.greet()
    await agent.send(output("../escape", 0, b"x") + frame(reply=wire.Reply(id=99)))
    process = await agent.start()
    assert [path.stem for path in tmp_path.iterdir()] == [process]
    assert agent.processes.get(process).cwd == "/\ufffd[2J"


@pytest.mark.parametrize("version", [1, framing.VERSION + 1])
async def test_an_agent_of_an_unknown_version_is_refused(agent, version):
    await agent.greet(version=version)
    with pytest.raises(GuestFault, match="protocol"):
        await agent.task


async def test_a_reset_repeats_requests_and_skips_stale_bytes(agent):
    await agent.greet()
    process = await agent.start()
    await agent.send(output(process, 0, b"one "))
    assert (await agent.receive()).acknowledgement.offset == 4
    flushing = asyncio.create_task(agent.guest.flush())
    request = (await agent.receive()).request
    old = framing.MARKER + frame(welcome=wire.Welcome(version=framing.VERSION, nonce=b"old"))
    hello = await agent.greet(stale=b"tail" + old + output(process, 4, b"stale")[:-3])
    assert dict(hello.offsets) == {process: 4}
    assert (await agent.receive()).request == request
    await agent.send(output(process, 4, b"two") + ended(process, output_size=7, exit_code=0))
    await agent.send(frame(reply=wire.Reply(id=request.id)))
    await flushing
    assert (await collect(agent.processes, process)).text == "one two"


async def test_silence_is_a_fault_unless_the_vm_is_paused(agent, monkeypatch):
    await agent.greet()
    await agent.start()
    monkeypatch.setattr(limits, "LOST_AFTER_SECONDS", 0.1)
    agent.guest.paused()
    done, _ = await asyncio.wait([agent.task], timeout=0.4)
    assert not done
    agent.guest.resumed()
    with pytest.raises(GuestFault, match="has not answered"):
        await agent.task


async def test_a_flood_is_read_no_faster_than_its_limit(agent, monkeypatch):
    await agent.greet()
    process = await agent.start()
    monkeypatch.setattr(limits, "MAX_FRAMES_PER_SECOND", 1)
    await agent.send(b"".join(output(process, offset, b"x") for offset in range(500)))
    await asyncio.wait([agent.task], timeout=0.3)
    assert agent.processes.get(process).output_size < 100


async def test_output_that_the_disk_refused_is_asked_for_again(agent, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    await agent.greet()
    process = await agent.start()
    everything = output(process, 0, b"kept") + ended(process, output_size=4, exit_code=0)
    with monkeypatch.context() as patch:
        patch.setattr(output_log.os, "pwrite", full)
        await agent.send(everything)
        acknowledgement = (await agent.receive()).acknowledgement
        assert acknowledgement == wire.Acknowledgement(process_id=process, resend=True)
        with pytest.raises(ServiceError) as caught:
            await agent.guest.start_process(command(["true"]))
        assert caught.value.reason is Reason.DISK_FULL
    await agent.send(everything)
    assert (await collect(agent.processes, process)).text == "kept"
