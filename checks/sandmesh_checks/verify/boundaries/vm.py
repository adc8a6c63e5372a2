"""Checks that root in a guest can reach nothing of the host's or of a neighbour's."""

import contextlib
import json
import os
import secrets
import select
import socket
import subprocess
from collections.abc import Iterator
from pathlib import Path

from sandmesh import Sandbox
from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.harness.guests import python, python_argv, run, wait_for_output
from sandmesh_checks.harness.internet.layout import BLOCKED_ORIGIN, NODE, SPEAKER
from sandmesh_checks.harness.vm_location import vmm_pid
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_checks.verify.subject import Subject, check
from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2
from sandmesh_worker.network.slots.layout import GUEST_GATEWAY

# Eight bytes over and over, so that one sample from each 4 KiB of a disk finds a canary.
CANARY_BYTES = 64 << 10
NEIGHBOUR_PORT = 2222
# Network, block, console, entropy, balloon and vsock. A folder of the host's would be 9 or 26.
VIRTIO_DEVICES = {1, 2, 3, 4, 5, 19}
GUEST_FILESYSTEMS = {"ext4", "overlay"}
KERNEL_FILESYSTEMS = {"cgroup2", "devpts", "devtmpfs", "mqueue", "proc", "rootfs", "sysfs", "tmpfs"}

_SCAN_DISKS = """
import json, mmap, os
buffer = mmap.mmap(-1, 4 << 20)
samples = memoryview(buffer).cast("Q")[::512]
found = set()
for name in os.listdir("/sys/block"):
    disk = os.open("/dev/" + name, os.O_RDONLY | os.O_DIRECT)
    while os.readv(disk, [buffer]):
        sampled = samples.tobytes()
        found.update(mark for mark in marks if bytes.fromhex(mark) in sampled)
print(json.dumps(sorted(found)))
"""

_SCAN_AGENT = """
import json
found = set()
with open("/proc/1/mem", "rb", buffering=0) as memory:
    for line in open("/proc/1/maps"):
        span, mode = line.split()[:2]
        if mode.startswith("rw"):
            start, end = (int(number, 16) for number in span.split("-"))
            memory.seek(start)
            data = memory.read(end - start)
            found.update(mark for mark in marks if bytes.fromhex(mark) in data)
print(json.dumps(sorted(found)))
"""

# The agent holds the channel open, so root takes a copy of its descriptor, with pidfd_getfd.
_WRITE_TO_CHANNEL = """
import ctypes, os
agent = os.pidfd_open(1)
for number in os.listdir("/proc/1/fd"):
    with contextlib.suppress(OSError):
        target = os.readlink("/proc/1/fd/" + number)
        copy = ctypes.CDLL(None).syscall(438, agent, int(number), 0)
        is_channel = target.startswith("/dev/vport")
        if target.startswith("socket:"):
            end = socket.socket(fileno=copy)
            is_channel = end.family == socket.AF_VSOCK and end.getpeername()
        if is_channel:
            os.write(copy, frames)
"""


@contextlib.contextmanager
def _host_canary(subject: Subject, mark: bytes) -> Iterator[Path]:
    """Yields the path of a canary file beside the guests' disks.

    On a deployment, whose host we cannot write to, it is only a name.
    """
    if subject.stack is None:
        yield Path("/var/tmp", f"canary-{secrets.token_hex(8)}")
        return
    path = subject.stack.home / f"canary-{secrets.token_hex(8)}"
    with path.open("xb") as file:
        file.write(mark * (CANARY_BYTES // len(mark)))
        file.flush()
        os.fsync(file.fileno())
    try:
        yield path
    finally:
        path.unlink()


def _plant(box: Sandbox, path: Path, mark: bytes) -> None:
    box.files.write(str(path), mark * (CANARY_BYTES // len(mark)), parents=True, user="root")
    run(box, ["sync"])


def _search(box: Sandbox, script: str, marks: dict[str, bytes]) -> set[str]:
    """Whose marks `script` finds. They travel in hex, or the search would find itself."""
    owners = {mark.hex(): owner for owner, mark in marks.items()}
    found = json.loads(python(box, f"marks = {[*owners]}\n{script}"))
    return {owners[mark] for mark in found}


def _only_its_own(found: set[str], place: str) -> None:
    control("its own" in found, f"the guest did not find its own canary in {place}")
    others = " and ".join(sorted(found - {"its own"}))
    expect(not others, f"the guest found {others} in {place}")


def _marks() -> dict[str, bytes]:
    owners = ("its own", "the neighbour's canary", "the host's canary")
    return {owner: secrets.token_urlsafe(6).encode() for owner in owners}


@check(
    "disks",
    "No block device holds a canary from outside the guest",
    control="the same search finds the guest's own canary",
)
def disks(subject: Subject) -> None:
    marks = _marks()
    with _host_canary(subject, marks["the host's canary"]) as path:
        # First, so that a disk that was handed on would have it.
        with subject.create() as former:
            _plant(former, path, marks["the neighbour's canary"])
        _plant(subject.create(), path, marks["the neighbour's canary"])
        box = subject.create()
        _plant(box, path, marks["its own"])
        _only_its_own(_search(box, _SCAN_DISKS, marks), "its disks")


@check(
    "mounts",
    "No mount or device leads to files outside the guest",
    control="the guest reads its own file at the same path",
)
def mounts(subject: Subject) -> None:
    marks = _marks()
    with _host_canary(subject, marks["the host's canary"]) as path:
        _plant(subject.create(), path, marks["the neighbour's canary"])
        box = subject.create()
        script = f"""
import glob, json, os
points = [line.split()[1] for line in open("/proc/mounts")]
roots = [*points, *glob.glob("/proc/[0-9]*/root"), *glob.glob("/proc/1/fd/*")]
found = set()
for root in roots:
    for tail in ({str(path)!r}, "/../../../.." + {str(path)!r}, "/" + {path.name!r}):
        with contextlib.suppress(OSError), open(root + tail, "rb") as file:
            found.add(file.read(8).hex())
print(json.dumps(sorted(found)))
"""
        before = _search(box, script, marks)
        _plant(box, path, marks["its own"])
        _only_its_own(before | _search(box, script, marks), "its mounts")
    kinds = {line.split()[2] for line in run(box, "cat /proc/mounts /proc/1/mounts").splitlines()}
    strange = kinds - GUEST_FILESYSTEMS - KERNEL_FILESYSTEMS
    expect(not strange, f"the guest has mounts of the kinds {sorted(strange)}")
    devices = {int(id, 16) for id in run(box, "cat /sys/bus/virtio/devices/*/device").split()}
    expect(devices <= VIRTIO_DEVICES, f"the guest has the virtio devices {sorted(devices)}")


@check(
    "channel-reading",
    "The channel brings no neighbour's secret and no token into the guest",
    control="the guest finds its own secret in its agent's memory",
)
def channel_reading(subject: Subject) -> None:
    own, neighbours = secrets.token_hex(16), secrets.token_hex(16)
    neighbour, box = (subject.create(env={"CANARY": value}) for value in (neighbours, own))
    control(run(neighbour, "echo $CANARY").strip() == neighbours, "the neighbour lacks its secret")
    # Every token begins with the same header, which is no secret.
    header = subject.client._connection.credential.token().partition(".")[0]
    marks = {"its own": own, "the neighbour's secret": neighbours, "a token": header}
    found = _search(box, _SCAN_AGENT, {owner: mark.encode() for owner, mark in marks.items()})
    _only_its_own(found, "its agent's memory")


@check(
    "channel-writing",
    "A message forged on the channel cannot speak for a neighbour",
    control="the same message about the guest's own command is accepted",
)
def channel_writing(subject: Subject) -> None:
    neighbour, box = subject.create(), subject.create()
    theirs, own = neighbour.start(["cat"]), box.start(["cat"])
    # In this order, so that the first has been dealt with when the second shows.
    outputs = [agent_pb2.Output(process_id=each.id, data=b"forged") for each in (theirs, own)]
    messages = (agent_pb2.GuestFrame(output=output).SerializeToString() for output in outputs)
    python(box, f"frames = {b''.join(map(framing.encode, messages))!r}\n{_WRITE_TO_CHANNEL}")
    wait_until(lambda: own.refresh().output_size, "the control: a forged message to arrive")
    expect(not theirs.refresh().output_size, "the forged output is in the neighbour's log")
    theirs.write(b"alive\n")
    wait_for_output(theirs, b"alive")


def _addresses(pid: int) -> set[str]:
    """The IPv4 addresses in a process's network namespace, without loopback."""
    argv = ["nsenter", f"--net=/proc/{pid}/ns/net", "ip", "-json", "-4", "address"]
    links = json.loads(subprocess.run(argv, check=True, capture_output=True).stdout)
    return {each["local"] for link in links for each in link["addr_info"]} - {"127.0.0.1"}


def _was_visited(server: socket.socket) -> bool:
    return bool(select.select([server], [], [], 0)[0])


@check(
    "host-and-neighbour",
    "No rule reaches a neighbour, or an address of the host's that is not opened",
    control="the neighbour serves and sends, and the host answers at an opened address",
)
def host_and_neighbour(subject: Subject) -> None:
    stack, internet = subject.own_stack(), subject.own_internet()
    neighbour = subject.create(allow=[f"{BLOCKED_ORIGIN}:123 udp"])
    listen = f"""
        server = socket.create_server(("", {NEIGHBOUR_PORT}))
        server.settimeout(None)
        print("listening")
        print("visited by", server.accept()[1][0])
    """
    listener = neighbour.start(python_argv(listen))
    wait_for_output(listener, b"listening")
    addresses = sorted(_addresses(os.getpid()) | _addresses(vmm_pid(stack, neighbour)))
    # On every address of the isolated namespace, which are all ours.
    with socket.create_server(("", 0)) as canary:
        ports = [canary.getsockname()[1], int(stack.url.rpartition(":")[2]), NEIGHBOUR_PORT]
        # The operator has opened the range of `NODE`, so there a rule would be enough.
        listed = ",".join(map(str, ports))
        rules = [f"{address}:{listed}" for address in addresses if address != NODE]
        box = subject.create(allow=[*rules, f"{SPEAKER}:22"], allow_public=True)
        probe = f"""
            for address in {[*addresses, GUEST_GATEWAY]}:
                if not attempt("{BLOCKED_ORIGIN}", 123, socket.SOCK_DGRAM, source=address):
                    sys.exit("it could not send from " + address)
                for port in {ports}:
                    if attempt(address, port):
                        print(address, port)
            print(attempt("{SPEAKER}", 22))
        """
        *reached, test_host = python(box, probe).splitlines()
        control(test_host == "True", "the guest has no network")
        expect(not reached, f"the guest connected to {', '.join(reached)}")
        expect(not _was_visited(canary), "the guest reached the host's canary")
        box.allow(f"{NODE}:{ports[0]}")
        python(box, f'attempt("{NODE}", {ports[0]})')
        control(_was_visited(canary), "the canary is unreachable where the operator opens it too")
    expect(not internet.packets(BLOCKED_ORIGIN), "the guest sent with its neighbour's address")
    own_calls = f"""
        attempt("{BLOCKED_ORIGIN}", 123, socket.SOCK_DGRAM)
        attempt("127.0.0.1", {NEIGHBOUR_PORT})
    """
    python(neighbour, own_calls)
    wait_for_output(listener, b"visited by 127.0.0.1")
    control(internet.packets(BLOCKED_ORIGIN), "the neighbour's own packet did not arrive")


CHECKS = [disks, mounts, channel_reading, channel_writing, host_and_neighbour]
