"""The routes that give sandboxes' use of CPU, memory and disk over time."""

import asyncio
import time
from typing import Annotated

from pydantic import Field

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits, views
from sandmesh_gateway.e2b.bodies import Body, parse_query
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.sandboxes import get_unless_failed
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply

# To the end of the year 9999, as a `Timestamp` goes.
_UnixTime = Annotated[int, Field(ge=0, le=253_402_300_799)]


class _Interval(Body):
    start: _UnixTime = 0
    end: _UnixTime | None = None


class _Batch(Body):
    ids: str = Field(alias="sandbox_ids")


async def series(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    interval, now = parse_query(_Interval, exchange.query), time.time()
    if interval.end is not None and interval.end < interval.start:
        raise invalid("start must not be after end")
    sandbox = await get_unless_failed(account, sandbox_id)
    samples = await _samples(account, sandbox.id, interval.start, interval.end)
    ends_now = interval.end is None or interval.end >= now - limits.METRICS_SLACK_SECONDS
    # A sandbox that has just begun has no sample yet.
    if not samples and sandbox.state == pb.STATE_RUNNING and interval.start <= now and ends_now:
        samples = [await _measure(account, sandbox)]
    return json_reply(200, list(map(_view, samples)))


async def latest(account: Account, exchange: Exchange, _: str) -> Reply:
    """The last sample of each of these sandboxes that has run lately."""
    ids = dict.fromkeys(parse_query(_Batch, exchange.query).ids.split(","))
    if len(ids) > limits.MAX_METRICS_BATCH:
        raise invalid(f"sandbox_ids has more than {limits.MAX_METRICS_BATCH} ids")
    found, start = {}, int(time.time()) - limits.RECENT_METRICS_SECONDS
    for sandbox_id in ids:
        try:
            if samples := await _samples(account, sandbox_id, start, None):
                found[sandbox_id] = _view(samples[-1])
        except ServiceError as error:
            if error.reason is not Reason.NOT_FOUND:
                raise
    return json_reply(200, {"sandboxes": found})


async def _samples(
    account: Account, sandbox_id: str, start: int, end: int | None
) -> list[pb.UsageSample]:
    try:
        listed = await account.native.call(
            "ListUsageSamples",
            sandbox_id=sandbox_id,
            start_time={"seconds": start},
            end_time=None if end is None else {"seconds": end},
        )
    except ServiceError as error:
        # A worker of an earlier release keeps none.
        if error.reason not in (Reason.UNSUPPORTED, Reason.UNKNOWN_METHOD):
            raise
        return []
    return list(listed.samples)


async def _measure(account: Account, sandbox: pb.Sandbox) -> pb.UsageSample:
    before = await account.native.call("GetUsage", sandbox_id=sandbox.id)
    await asyncio.sleep(limits.CPU_SAMPLE_SECONDS)
    after = await account.native.call("GetUsage", sandbox_id=sandbox.id)
    used = after.cpu_time.ToNanoseconds() - before.cpu_time.ToNanoseconds()
    passed = after.measure_time.ToNanoseconds() - before.measure_time.ToNanoseconds()
    share = used / max(passed * sandbox.resources.vcpus, 1)
    return pb.UsageSample(
        start_time=before.measure_time,
        # The VMM's own threads count too, so it can pass the whole.
        cpu_percent=round(100 * min(max(share, 0.0), 1.0), 2),
        memory_bytes=after.memory_bytes,
        disk_bytes=after.disk_bytes,
        resources=sandbox.resources,
    )


def _view(sample: pb.UsageSample) -> views.Json:
    size = sample.resources
    return {
        "timestamp": sample.start_time.ToJsonString(),
        "timestampUnix": sample.start_time.seconds,
        "cpuCount": size.vcpus,
        "cpuUsedPct": sample.cpu_percent,
        "memUsed": min(sample.memory_bytes, size.memory_mib << 20),
        "memTotal": size.memory_mib << 20,
        "memCache": 0,
        "diskUsed": min(sample.disk_bytes, size.disk_mib << 20),
        "diskTotal": size.disk_mib << 20,
    }
