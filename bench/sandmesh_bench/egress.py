"""Benchmarks the cost of the network policy.

curl, in a namespace behind a real slot, fetches over TLS from the test internet: through the real
egress service, and through the same Envoy with no policy. A VM would be the slowest part and hide
the difference, so there is none.
"""

import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh_bench import machine
from sandmesh_bench.egress_baseline import baseline_config
from sandmesh_bench.figures import A_SECOND, MIB_A_SECOND, Row, Series, Target
from sandmesh_bench.plan import Plan
from sandmesh_checks.harness.failure import expect
from sandmesh_checks.harness.internet import layout
from sandmesh_checks.harness.internet.namespace import Internet, open_internet
from sandmesh_common import rpc
from sandmesh_common.envoy import keep_envoy_running
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1 import egress_pb2, egress_pb2_grpc
from sandmesh_common.settings import load_settings
from sandmesh_egress.proxy import limits
from sandmesh_egress.proxy.service import envoy_threads, envoy_uid, wait_until_listening
from sandmesh_worker.network import slots

# With no VM in the way, a download must be this many streams long to be worth timing.
DOWNLOAD_STREAMS = 8
REQUESTS_PER_ROUND = 200
CONNECTIONS_PER_ROUND = 30
# Within the burst that one sandbox is allowed.
CAPACITY_REQUESTS = 1000
PARALLEL_CONNECTIONS = 8
# A policy of a realistic size, around the one rule that matches.
OTHER_RULES = [f"*.site{number}.test" for number in range(100)]
BASELINE = (layout.NODE, 9443)

Curl = Sequence[str]


@dataclass(frozen=True)
class Paths:
    """curl's argv without the policy and with it, and the egress service's pid."""

    bare: Curl
    policed: Curl
    service_pid: int


@asynccontextmanager
async def process(*argv: str, env: dict[str, str] | None = None) -> AsyncIterator[int]:
    child = await asyncio.create_subprocess_exec(*argv, env=env)
    try:
        yield child.pid
    finally:
        child.terminate()
        await child.wait()


@asynccontextmanager
async def client_behind(slot: slots.Slot) -> AsyncIterator[list[str]]:
    """Puts a namespace where the VM would be, and yields the argv prefix that enters it."""
    async with process("unshare", "--net", "sleep", "infinity") as pid:
        while os.path.samefile(f"/proc/{pid}/ns/net", "/proc/self/ns/net"):
            await asyncio.sleep(0.01)
        inside = ["nsenter", f"--net=/proc/{pid}/ns/net"]
        in_slot = f"""link delete {slots.TAP}
            link add {slots.TAP} type veth peer name eth0 address {slots.GUEST_MAC} netns {pid}
            address add {slots.GUEST_GATEWAY}/{slots.GUEST_PREFIX} dev {slots.TAP}
            link set {slots.TAP} up"""
        in_client = f"""address add {slots.GUEST_ADDRESS}/{slots.GUEST_PREFIX} dev eth0
            link set eth0 up
            route add default via {slots.GUEST_GATEWAY}"""
        for enter, script in (["nsenter", f"--net={slot.namespace}"], in_slot), (inside, in_client):
            subprocess.run([*enter, "ip", "-batch", "-"], input=script.encode(), check=True)
        yield inside


@asynccontextmanager
async def both_paths(internet: Internet, home: Path) -> AsyncIterator[Paths]:
    env = {"PATH": os.environ["PATH"], "SANDMESH_HOME": str(home), **internet.environment}
    env |= {"SANDMESH_LOG_LEVEL": "warning", "SANDMESH_SLOT_SPARES": "0", "GRPC_VERBOSITY": "NONE"}
    settings = load_settings(env)
    async with AsyncExitStack() as undo:
        undo.callback(shutil.rmtree, settings.run_dir, ignore_errors=True)
        config = settings.make_run_dir("baseline", mode=0o755) / "envoy.pb"
        server_pem = (internet.folder / "server.pem").read_bytes()
        config.write_bytes(baseline_config(BASELINE, layout.CDN, server_pem))
        config.chmod(0o644)
        envoy = asyncio.create_task(
            keep_envoy_running(config, uid=envoy_uid(settings), concurrency=envoy_threads())
        )
        undo.push_async_callback(asyncio.wait, [envoy])
        undo.callback(envoy.cancel)
        await wait_until_listening(*BASELINE)

        service = process(sys.executable, "-m", "sandmesh_egress", env=env)
        pid = await undo.enter_async_context(service)
        pool = await undo.enter_async_context(slots.open_slots(settings, frozenset()))
        slot = await pool.claim()
        undo.push_async_callback(pool.release, slot)
        inside = await undo.enter_async_context(client_behind(slot))
        target = rpc.address(settings, callee=rpc.Service.EGRESS, caller=rpc.Service.WORKER)
        egress = egress_pb2_grpc.EgressServiceStub(
            await undo.enter_async_context(rpc.connect(target))
        )
        root = await egress.GetTrustRoot(
            egress_pb2.GetTrustRootRequest(), wait_for_ready=True, timeout=60
        )
        policy = NetworkPolicy(allow=[*OTHER_RULES, "allowed.test", "{}:{}".format(*BASELINE)])
        await egress.Enforce(
            egress_pb2.EnforceRequest(
                slot=slot.to_proto(),
                sandbox_id=new_id("sbx"),
                config=egress_pb2.EgressConfig(revision=1, policy=policy),
            )
        )

        async def release() -> None:
            await egress.Release(egress_pb2.ReleaseRequest(slot_index=slot.index))

        undo.push_async_callback(release)
        roots = home / "roots.pem"
        roots.write_bytes(root.certificate_pem + internet.ca_file.read_bytes())
        curl = [*inside, "curl", "--no-progress-meter", "--fail", "--fail-early"]
        curl += ["--noproxy", "*", "--cacert", str(roots), "--connect-to"]
        yield Paths([*curl, "::{}:{}".format(*BASELINE)], [*curl, f"::{layout.CDN}:443"], pid)


def fetch(curl: Curl, path: str, figure: str, *options: str) -> list[float]:
    report = ["--output", os.devnull, "--write-out", f"%{{{figure}}}\n"]
    output = subprocess.check_output([*curl, *options, *report, f"https://allowed.test{path}"])
    return [float(line) for line in output.split()]


def compare(
    paths: Paths, rounds: int, title: str, unit: str, measure: Callable[[Curl], Iterable[float]]
) -> tuple[Series, Series]:
    """Measures with the policy and without, alternately, so that a busy spell falls on both."""
    policed, bare = Series(title, unit), Series("the same Envoy with no policy", unit)
    for _ in range(rounds):
        bare.samples += measure(paths.bare)
        policed.samples += measure(paths.policed)
    return policed, bare


def requests(paths: Paths, rounds: int, name: str, title: str, count: int, *options: str) -> Row:
    def measure(curl: Curl) -> list[float]:
        return [each * 1000 for each in fetch(curl, f"/[1-{count}]", "time_total", *options)]

    policed, bare = compare(paths, rounds, title, "ms", measure)
    return Row(name, policed, [bare], policed.median - bare.median)


def download(paths: Paths, rounds: int, size: int, version: str) -> Row:
    def measure(curl: Curl) -> list[float]:
        speeds = fetch(curl, f"/bytes/{size}", "speed_download", f"--http{version}")
        return [each / (1 << 20) for each in speeds]

    title = f"A download through the policy, HTTP/{version}"
    policed, bare = compare(paths, rounds, title, MIB_A_SECOND, measure)
    own = (size >> 20) * 1000 * (1 / policed.median - 1 / bare.median)
    target = Target("the share of the floor", policed.median / bare.median, 0.7, at_least=True)
    return Row(f"egress-download-http{version}", policed, [bare], own, [target])


def capacity(paths: Paths, rounds: int) -> Row:
    """Measures decisions for each second of the service's CPU time.

    Wall time would not do: one sandbox is not allowed as many requests as a core can decide.
    """
    rate = Series("Egress decisions for each second of the service's CPU", A_SECOND)
    options = ("--http1.1", "--parallel", "--parallel-max", str(PARALLEL_CONNECTIONS))
    for _ in range(rounds):
        time.sleep(CAPACITY_REQUESTS / limits.REQUESTS_PER_SECOND)
        before = machine.cpu_ms(paths.service_pid)
        answers = fetch(paths.policed, f"/[1-{CAPACITY_REQUESTS}]", "time_total", *options)
        rate.add(len(answers) * 1000 / (machine.cpu_ms(paths.service_pid) - before))
    target = Target("the rate", rate.median, 2000, at_least=True)
    return Row("egress-rate", rate, own_ms=1000 / rate.median, targets=[target])


def measure_all(paths: Paths, plan: Plan) -> list[Row]:
    rounds, rows = max(1, plan.rounds // 3), []
    for version in ("1.1", "2"):
        name, title = f"egress-http{version}", f"A request and its decision, HTTP/{version}"
        row = requests(paths, rounds, name, title, REQUESTS_PER_ROUND, f"--http{version}")
        rows.append(replace(row, targets=[Target("the excess in ms", row.own_ms or 0, 1)]))
    rows.append(capacity(paths, rounds))
    # Two decisions, and an upstream handshake that only the policy's path repeats.
    anew = ("--http1.1", "--no-sessionid", "--header", "Connection: close")
    title = "A request on a new connection"
    rows.append(requests(paths, rounds, "egress-connect", title, CONNECTIONS_PER_ROUND, *anew))
    size = plan.stream_mib * DOWNLOAD_STREAMS << 20
    return rows + [download(paths, rounds, size, version) for version in ("1.1", "2")]


async def egress(plan: Plan) -> list[Row]:
    for program in ("curl", "ip", "nsenter", "unshare"):
        expect(shutil.which(program), f"this needs the program {program}")
    with open_internet() as internet, tempfile.TemporaryDirectory() as home:
        async with both_paths(internet, Path(home)) as paths:
            return await asyncio.to_thread(measure_all, paths, plan)
