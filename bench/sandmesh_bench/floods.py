"""Benchmarks a quiet project's command beside each of three floods from another project."""

import asyncio
import json
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass

from sandmesh import AsyncClient, AsyncSandbox
from sandmesh.policy.limits import MAX_PATH_PREFIX_CHARACTERS, MAX_RULES
from sandmesh_bench import flooder
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_checks.harness.failure import expect
from sandmesh_common.settings.gateway import split_listen

_SAMPLES_A_ROUND = 3
# Long enough to hold several of the policies that are still admitted, one every few seconds.
_SECONDS_A_ROUND = 0.5
# A flood first spends its project's burst. It must be refused within this time.
_BURST_SECONDS = 30
# A JSON Web Token's signature, in characters.
_SIGNATURE_LENGTH = 86


@dataclass(frozen=True)
class _Kind:
    """A flood. `request` makes its HTTP request, from a token and a sandbox's id."""

    name: str
    title: str
    per_second: int
    request: Callable[[str, str], str]
    # The status of a request that the limits let through.
    admitted: str = "200"


def _http(verb: str, path: str, token: str, body: str = "") -> str:
    headers = f"host: sandmesh\r\nauthorization: Bearer {token}\r\ncontent-length: {len(body)}"
    return f"{verb} {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}"


def _set_policy(token: str, sandbox_id: str) -> str:
    path = "/segment" * (MAX_PATH_PREFIX_CHARACTERS // len("/segment"))
    rules = [f"GET host{number}.example.com{path}" for number in range(MAX_RULES)]
    body = json.dumps({"networkPolicy": {"allow": rules}})
    return _http("POST", f"/v1/sandboxes/{sandbox_id}:setNetworkPolicy", token, body)


def _read(token: str, sandbox_id: str) -> str:
    return _http("GET", f"/v1/sandboxes/{sandbox_id}", token)


def _read_with_a_bad_token(token: str, sandbox_id: str) -> str:
    """Only a check of its signature tells that the token is bad."""
    signed, signature = token[:-_SIGNATURE_LENGTH], token[-_SIGNATURE_LENGTH:]
    return _read(signed + flooder.NUMBER + signature[len(flooder.NUMBER) :], sandbox_id)


_KINDS = (
    _Kind("policies", "5 policies of 1,000 long rules", 5, _set_policy),
    _Kind("reads", "480 reads", 480, _read),
    _Kind("tokens", "2,000 bad tokens", 2000, _read_with_a_bad_token, admitted="401"),
)


async def floods(rig: Rig) -> list[Row]:
    """Times `true` beside each flood, against the same just before and after it."""
    async with await rig.create() as box:
        await box.run(("true",))
        return [await _beside(rig, box, kind) for kind in _KINDS]


async def _beside(rig: Rig, box: AsyncSandbox, kind: _Kind) -> Row:
    measured, alone = Series(f"`true` beside {kind.title} a second"), Series("the same alone")
    in_burst = Series("the same before the flood's first refusal")
    seconds = rig.plan.rounds * _SECONDS_A_ROUND

    async def sample(into: Series) -> None:
        await rig.sleep_briefly()
        laps = Laps()
        expect((await box.run(("true",))).exit_code == 0, "`true` failed")
        laps.lap("command")
        into.add(laps.total)

    async def sample_alone() -> None:
        await rig.wait_until_idle()
        for _ in range(rig.plan.rounds * _SAMPLES_A_ROUND // 2):
            await sample(alone)

    async with _noisy_project(rig) as (token, sandbox_id):
        await sample_alone()
        port = split_listen(rig.stack.settings.listen)[1]
        request = kind.request(token, sandbox_id)
        flood = flooder.Flood(port, request, kind.per_second, _BURST_SECONDS + seconds)
        async with _flooding(flood) as (first_line, counts):
            began = time.monotonic()
            while not (first_line.done() and in_burst.samples):
                await sample(in_burst)
            burst_seconds = time.monotonic() - began
            expect(first_line.result() == b"refused\n", "the flood was never refused")
            with rig.metering() as used:
                while time.monotonic() < began + burst_seconds + seconds:
                    await sample(measured)
        expect(counts.get(kind.admitted, 0) > 0, f"the flood's requests failed: {counts}")
    await sample_alone()
    facts = {
        "requests offered": counts["offered"],
        "requests refused with RATE_LIMITED": counts["refused"],
        "seconds of flood": burst_seconds + seconds,
        "seconds until the first refusal": burst_seconds,
        "CPU of the services after that, % of a core": sum(used.values()) / seconds / 10,
    }
    target = Target("the ratio to the same alone", measured.median / alone.median, 2)
    own = measured.median - alone.median
    return Row(f"flood-{kind.name}", measured, [alone, in_burst], own, [target], facts)


@asynccontextmanager
async def _noisy_project(rig: Rig) -> AsyncIterator[tuple[str, str]]:
    """Makes a project with a full budget and one sandbox. Yields its token and the sandbox's id."""
    stack, name, password = rig.stack, f"noisy-{secrets.token_hex(4)}", secrets.token_hex(16)
    login = await rig.client.login(stack.admin_name, stack.admin_password)
    async with AsyncClient(stack.url, access_token=login.access_token) as operator:
        await operator.projects.create(name, admin_username="admin", admin_password=password)
    token = (await rig.client.login("admin", password, project=name)).access_token
    async with AsyncClient(stack.url, access_token=token) as noisy, await noisy.create() as box:
        yield token, box.id


@asynccontextmanager
async def _flooding(
    flood: flooder.Flood,
) -> AsyncIterator[tuple[asyncio.Task[bytes], dict[str, int]]]:
    """Runs a flood. Yields the read of its first line, and its counts, filled in on leaving."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", flooder.__name__, stdin=pipe, stdout=pipe
    )
    assert process.stdin
    assert process.stdout
    process.stdin.write(json.dumps(asdict(flood)).encode() + b"\n")
    first_line = asyncio.create_task(process.stdout.readline())
    counts: dict[str, int] = {}
    try:
        yield first_line, counts
    finally:
        process.stdin.close()
        await first_line
        last_line = await process.stdout.read()
        await process.wait()
    counts |= json.loads(last_line)
