"""What the worker sends to a busy agent, in which order, and how long it waits for it."""

import asyncio

import pytest

from sandmesh.v1.processes_pb2 import Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import GuestFault, Identity, channel, limits
from sandmesh_worker.guest.limits import WINDOWS, Lane
from sandmesh_worker.guest.record import key_of_id
from tests.guest.commands import command
from tests.guest.fake_agent import frame


@pytest.fixture
async def begin():
    """Starts calls as tasks, lets each reach the channel, and cancels what is left at the end."""
    tasks = []

    async def begin_all(*calls):
        tasks.extend(begun := [asyncio.create_task(call) for call in calls])
        await asyncio.sleep(0)
        return begun

    yield begin_all
    await cancel(*tasks)


async def cancel(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def starts(agent, count):
    return [agent.guest.start_process(command(["true"])) for _ in range(count)]


def kinds(requests):
    return [request.WhichOneof("body") for request in requests]


async def requests_until(agent, kind):
    requests = []
    while kinds(requests[-1:]) != [kind]:
        requests.append((await agent.receive()).request)
    return requests


async def answer(agent, request, **fields):
    started = b""
    if request.HasField("start") and not fields:
        started = frame(started=wire.Started(process_id=request.start.process_id, pid=2))
    await agent.send(started + frame(reply=wire.Reply(id=request.id, **fields)))


async def round_trip(agent, begin):
    """Returns what the worker has sent so far, once it has handled what the agent has."""
    (flushing,) = await begin(agent.guest.flush())
    *earlier, flush = await requests_until(agent, "flush")
    await answer(agent, flush)
    await flushing
    return earlier


async def chatter(agent):
    while True:
        await agent.send(frame(reply=wire.Reply()))
        await asyncio.sleep(0.005)


async def test_the_workers_own_calls_and_a_kill_pass_full_queues(agent, begin):
    await agent.greet()
    process = await agent.start()
    signals = [agent.guest.signal(process, 18) for _ in range(700)]
    waiting = await begin(*starts(agent, 250), *signals)
    assert waiting[-1].exception().reason is Reason.RATE_LIMITED
    await begin(agent.guest.kill(process), agent.guest.set_clock())
    windows = {lane: [lane.name.lower()] * WINDOWS[lane] for lane in (Lane.START, Lane.SIGNAL)}
    sent = kinds(await requests_until(agent, "set_clock"))
    assert sent == [*windows[Lane.START], *windows[Lane.SIGNAL], "kill", "set_clock"]

    await agent.greet()
    sent = kinds(await requests_until(agent, "start"))
    assert sent == ["set_clock", "kill", *windows[Lane.SIGNAL], "start"]


async def test_cancelled_calls_keep_their_places_in_the_window(agent, begin):
    await agent.greet()
    await agent.start()
    for _ in range(5):
        await cancel(*await begin(*starts(agent, 3)))
    assert kinds(await round_trip(agent, begin)) == ["start"] * WINDOWS[Lane.START]


async def test_input_that_nobody_reads_holds_up_no_other_input(agent, begin):
    await agent.greet()
    processes = [await agent.start() for _ in range(3 * WINDOWS[Lane.INPUT])]
    for process in processes:
        agent.processes.require(process).update(Process(stdin=True))
    writes = await begin(*(agent.guest.write_input(process, b"x") for process in processes))
    for _ in range(2):
        *inputs, ping = await requests_until(agent, "ping")
        assert kinds(inputs) == ["input"] * WINDOWS[Lane.INPUT]
        await answer(agent, ping)
    *_, last = [(await agent.receive()).request for _ in range(WINDOWS[Lane.INPUT])]
    await answer(agent, last)
    assert await writes[-1] is False
    assert not any(write.done() for write in writes[:-1])


async def test_a_request_overtakes_the_data_of_streams_which_stays_whole(agent, begin):
    await agent.greet()
    streams = []
    for _ in range(32):
        (opening,) = await begin(agent.guest.dial(80))
        stream_id = (await agent.receive()).stream.id
        await agent.send(frame(stream=wire.StreamFrame(id=stream_id, opened=True)))
        streams.append(await opening)
    size = limits.STREAMS["dial"].window_bytes
    for stream in streams:
        await stream.write(bytes(size))
        stream.write_eof()
    await begin(agent.guest.flush())
    frames = [await agent.receive() for _ in range(32 * (size // framing.MAX_CHUNK_BYTES + 1) + 1)]
    position = [each.HasField("request") for each in frames].index(True)
    assert position < len(frames) / 4
    del frames[position]
    assert [each.stream.WhichOneof("body") for each in frames] == ["data", "data", "end"] * 32


async def test_a_queued_start_waits_while_others_are_answered_and_no_longer(
    agent, begin, monkeypatch
):
    monkeypatch.setattr(limits, "CALL_SECONDS", 16 * channel._TICK_SECONDS)
    await agent.greet()
    *served, ignored = await begin(*starts(agent, 25))
    for _ in served:
        await asyncio.sleep(2 * channel._TICK_SECONDS)
        await answer(agent, (await agent.receive()).request)
    assert len(await asyncio.gather(*served)) == 24
    await begin(chatter(agent))
    with pytest.raises(ServiceError, match="did not answer in time"):
        await ignored


async def test_a_guest_that_talks_and_does_not_answer_is_neither_failed_nor_waited_for(
    agent, begin, monkeypatch
):
    monkeypatch.setattr(limits, "DEFER_AFTER_SECONDS", 0.05)
    await agent.greet()
    talking = await begin(chatter(agent))
    await agent.guest.prepare(Identity("box"), may_defer=True)
    for _ in range(3):
        await agent.guest.set_clock()
    await cancel(*talking)

    await begin(*starts(agent, 1))
    await agent.greet()
    requests = await requests_until(agent, "start")
    assert kinds(requests) == ["prepare", "set_clock", "start"]
    await answer(agent, requests[0], failure=wire.Failure(message="no network"))
    with pytest.raises(GuestFault, match="did not become ready: no network"):
        await agent.task


async def test_a_silent_guest_fails_the_call_that_sets_its_clock(agent, monkeypatch):
    await agent.greet()
    await agent.start()
    monkeypatch.setattr(limits, "DEFER_AFTER_SECONDS", 0.1)
    monkeypatch.setattr(limits, "LOST_AFTER_SECONDS", 0.3)
    with pytest.raises(ServiceError, match="has not answered"):
        await agent.guest.set_clock()


async def test_an_agent_that_is_always_one_hello_behind_is_waited_for(agent, monkeypatch):
    monkeypatch.setattr(channel, "_HELLO_SECONDS", (1.0, 1.0))
    await agent.accept()
    for hello in [(await agent.receive()).hello for _ in range(2)]:
        welcome = wire.Welcome(version=framing.VERSION, nonce=hello.nonce)
        await agent.send(framing.MARKER + frame(welcome=welcome))
        await asyncio.sleep(1.5)
    assert agent.guest.has_answered


async def test_a_cancelled_start_that_was_sent_keeps_its_id_across_a_pause(agent, begin):
    await agent.greet()
    key = key_of_id("one request")
    sending = await begin(agent.guest.start_process(command(["true"]), key))
    process_id = (await agent.receive()).request.start.process_id
    await cancel(*sending)
    agent.guest.paused()
    with pytest.raises(ServiceError, match="paused"):
        await agent.guest.start_process(command(["true"]), key)
    agent.guest.resumed()
    await agent.greet()
    # Known to the agent, whose `Started` has yet to arrive.
    await round_trip(agent, begin)
    (repeat,) = await begin(agent.guest.start_process(command(["true"]), key))
    await answer(agent, (await agent.receive()).request)
    assert (await repeat).id == process_id


@pytest.mark.parametrize("settled_by", ["a refusal", "a handshake"])
async def test_cancelled_starts_that_never_ran_leave_no_records(agent, begin, tmp_path, settled_by):
    await agent.greet()
    await round_trip(agent, begin)
    await cancel(*await begin(*starts(agent, limits.MAX_RUNNING_PROCESSES)))
    sent = [(await agent.receive()).request for _ in range(WINDOWS[Lane.START])]
    ids = [request.start.process_id for request in sent]
    assert [record.id for record in agent.processes.running()] == ids
    if settled_by == "a refusal":
        for request in sent:
            await answer(agent, request, failure=wire.Failure(kind=wire.Failure.KIND_BAD_PROGRAM))
    else:
        await agent.greet(unknown_process_ids=ids)
    assert not await round_trip(agent, begin)
    assert not agent.processes.running()
    assert not list(tmp_path.iterdir())
