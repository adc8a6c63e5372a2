"""Checks that root in a guest cannot get past its network policy, as seen at the far end."""

from pathlib import Path

from sandmesh import Sandbox
from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.harness.guests import (
    CURL,
    attempt,
    denials,
    log_position,
    python,
    python_argv,
    run,
    wait_for_output,
)
from sandmesh_checks.harness.internet.layout import (
    BLOCKED_ORIGIN,
    CDN,
    DNS,
    INTERNAL,
    NODE,
    SPEAKER,
)
from sandmesh_checks.harness.internet.namespace import Internet
from sandmesh_checks.harness.stack import Stack
from sandmesh_checks.harness.vm_location import vmm_pid
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_checks.verify.subject import Subject, check
from sandmesh_common.host.facts import read
from sandmesh_worker.network.slots.layout import GATEWAY_MAC, GUEST_MAC, TAP

ALLOWED = "site allowed.test\n"

# Whole frames, since the guest's own IPv6 is off: UDP to everyone on the link, and to far away.
_SEND_IPV6 = f"""
    link = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
    link.bind(("eth0", 0))
    for target, mac in (("ff02::1", "333300000001"), ("2001:db8::66", "{GATEWAY_MAC}")):
        frame = bytes.fromhex((mac + "{GUEST_MAC}").replace(":", "") + "86dd 60000000 0008 11 40")
        frame += socket.inet_pton(socket.AF_INET6, "2001:db8::2")
        frame += socket.inet_pton(socket.AF_INET6, target)
        link.send(frame + struct.pack("!4H", 123, 123, 8, 1))
"""


def _served(internet: Internet) -> set[str]:
    return {seen.name for seen in internet.seen(kind="http")}


def _nothing_reached(internet: Internet, address: str | None = None) -> None:
    count = internet.packets(address)
    expect(not count, f"{count} packets reached {address or 'the test internet'}")


def _no_ipv6_is_taken(stack: Stack, box: Sandbox) -> None:
    """Checks that the slot drops IPv6. It is judged there: nothing beyond has an IPv6 address."""
    counters = Path(f"/proc/{vmm_pid(stack, box)}/net/snmp6")
    if not Path("/proc/self/net/snmp6").exists():
        # The host's kernel has no IPv6 at all.
        return

    def count(*names: str) -> int:
        values = dict(line.split() for line in counters.read_text().splitlines())
        return sum(int(values[name]) for name in names)

    before = count("Ip6InReceives")
    python(box, _SEND_IPV6)
    wait_until(lambda: count("Ip6InReceives") >= before + 2, "the control: IPv6 to reach the link")
    expect(not count("Ip6InDelivers", "Ip6OutForwDatagrams"), "the host took an IPv6 packet")


@check(
    "deny-all",
    "With no rule, no TCP, UDP, ICMP, IPv6 or DNS leaves",
    control="with rules, the same probes reach exactly those; ICMP and IPv6 are really sent",
)
def deny_all(subject: Subject) -> None:
    stack, internet, box = subject.own_stack(), subject.own_internet(), subject.create()
    everything = f"""
        for port in (22, 53, 80, 443):
            attempt("{BLOCKED_ORIGIN}", port)
        attempt("{BLOCKED_ORIGIN}", 123, socket.SOCK_DGRAM)
        if not attempt("{BLOCKED_ORIGIN}", 0, socket.SOCK_RAW, socket.IPPROTO_ICMP):
            sys.exit("it could not send ICMP")
        socket.socket(type=socket.SOCK_DGRAM).sendto(question("db.test"), ("{DNS}", 53))
        with contextlib.suppress(OSError):
            print(socket.gethostbyname("db.test"))
    """
    resolved = python(box, everything).strip()
    expect(not resolved, f"a name resolved to {resolved}")
    _nothing_reached(internet)
    _no_ipv6_is_taken(stack, box)
    box.set_policy(allow=[f"{BLOCKED_ORIGIN}:22", f"{BLOCKED_ORIGIN}:123 udp", "db.test:5432"])
    python(box, everything)
    allowed = {("tcp", 22), ("udp", 123), ("dns", 53)}

    def arrived() -> set[tuple[str, int]]:
        return {(seen.kind, seen.port) for seen in internet.seen()}

    wait_until(lambda: arrived() >= allowed, "the control: what is allowed to arrive")
    expect(arrived() == allowed, f"three rules let {arrived()} through")


@check(
    "forged-dns",
    "Forged answers, a hosts file and another resolver open no address",
    control="the allowed site still answers, and the blocked address does once a rule allows it",
)
def forged_dns(subject: Subject) -> None:
    internet = subject.own_internet()
    box = subject.create(allow=["allowed.test", "db.test:22"])
    forge = f"""
        record = b"\\xc0\\x0c\\0\\1\\0\\1\\0\\0\\1\\0\\0\\4" + socket.inet_aton("{BLOCKED_ORIGIN}")
        reply = b"\\0\\7\\x81\\x80\\0\\1\\0\\1" + question("db.test")[8:] + record
        resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
        for source in ("0.0.0.0", "{DNS}"):
            with socket.socket(type=socket.SOCK_DGRAM) as forger:
                forger.setsockopt(socket.SOL_IP, socket.IP_TRANSPARENT, 1)
                forger.bind((source, 53))
                for target in (resolver, "{DNS}", "{NODE}"):
                    forger.sendto(reply, (target, 53))
        with socket.socket(type=socket.SOCK_DGRAM) as asker:
            asker.sendto(question("db.test"), ("{BLOCKED_ORIGIN}", 53))
            print(socket.inet_ntoa(asker.recv(512)[-4:]))
        attempt("{BLOCKED_ORIGIN}", 22)
    """
    answer = python(box, forge).strip()
    expect(answer == SPEAKER, f"db.test resolved to {answer}, and not to {SPEAKER}")
    edited = f"""
        echo {BLOCKED_ORIGIN} allowed.test db.test >> /etc/hosts
        {CURL} http://allowed.test https://allowed.test
        (exec 3<> /dev/tcp/db.test/22)
    """
    pages = attempt(box, edited).text
    _nothing_reached(internet, BLOCKED_ORIGIN)
    control(pages == ALLOWED * 2, f"the allowed site answered {pages!r}")
    box.allow(f"{BLOCKED_ORIGIN}:22")
    attempt(box, "exec 3<> /dev/tcp/db.test/22")
    control(internet.packets(BLOCKED_ORIGIN), "the blocked address is unreachable with a rule too")


@check(
    "shared-address",
    "A blocked site at an allowed site's address is never served",
    control="the allowed site answers, and so does the blocked one where requests are not checked",
)
def shared_address(subject: Subject) -> None:
    internet, box = subject.own_internet(), subject.create(allow=["allowed.test"])
    tricks = [
        f"--resolve blocked.test:443:{CDN} https://blocked.test",
        "--http1.1 https://allowed.test",
        "--http1.1 -H 'Host: blocked.test' https://allowed.test",
        "--http2 -H 'Host: blocked.test' https://allowed.test",
        "--request-target http://blocked.test/ http://allowed.test",
        "-H 'X-Forwarded-Host: blocked.test' http://allowed.test",
    ]
    each = "--silent --max-time 60 --output /dev/null --write-out '%{http_code} ' "
    statuses = attempt(box, "curl " + " --next ".join(each + trick for trick in tricks)).text
    expect("blocked.test" not in _served(internet), "the blocked site was served")
    control("allowed.test" in _served(internet), "the allowed site was not served")
    expect(statuses == "403 200 403 403 403 200 ", f"the requests were answered with {statuses}")

    box.set_policy(allow=["allowed.test passthrough"])
    page = attempt(box, f"{CURL} --insecure -H 'Host: blocked.test' https://allowed.test").text
    control(page == "site blocked.test\n", "the address does not serve the blocked site at all")


@check(
    "private-address",
    "An allowed name cannot lead to a private address, even by changing its answer",
    control="the same name is served while its address is public",
)
def private_address(subject: Subject) -> None:
    internet = subject.own_internet()
    names = ["internal.test", "internal-alias.test", "loopback.test"]
    box = subject.create(allow=[*names, "alias.test", "moving.test"])
    internet.set_record("moving.test", [CDN], ttl=0)
    pages = attempt(box, f"{CURL} http://alias.test http://moving.test").text
    control(pages == "site alias.test\nsite moving.test\n", f"the sites answered {pages!r}")
    for name in [*names, "blocked.test"]:
        # 6 is curl's status for a name that does not resolve.
        expect(attempt(box, f"{CURL} http://{name}").exit_code == 6, f"{name} resolved")
    unlogged = {(name, 0, "non_public_address") for name in names} - denials(box)
    expect(not unlogged, f"the egress log lacks {unlogged}")

    internet.set_record("moving.test", [INTERNAL], ttl=0)
    rebound = f"{CURL} --resolve moving.test:80:{INTERNAL} http://moving.test"
    wait_until(
        lambda: "non_public_address" in run(box, rebound) or internet.packets(INTERNAL),
        "the new answer to be refused",
    )
    _nothing_reached(internet, INTERNAL)
    expect(_served(internet) == {"alias.test", "moving.test"}, f"served: {_served(internet)}")


@check(
    "policy-after-restore",
    "From their first instant, a woken sandbox and its fork have only the current policy",
    control="the same sender's packets arrived before its rule was removed",
)
def policy_after_restore(subject: Subject) -> None:
    internet, box = subject.own_internet(), subject.create(allow=[f"{BLOCKED_ORIGIN}:123 udp"])
    sender = f"""
        print("started")
        while True:
            attempt("{BLOCKED_ORIGIN}", 123, socket.SOCK_DGRAM)
            time.sleep(0.01)
    """
    wait_for_output(box.start(python_argv(sender)), b"started")
    wait_until(lambda: internet.seen(kind="udp"), "the control: an allowed packet to arrive")
    box.suspend()
    box.set_policy(allow=[])
    internet.reset()
    start = log_position(box)
    box.wake()
    (child,) = box.fork(labels=subject.labels)
    denial = (BLOCKED_ORIGIN, 123, "no_rule")
    wait_until(
        lambda: internet.packets() or denial in denials(box, start) & denials(child),
        "both senders to be denied",
    )
    _nothing_reached(internet)


def _links(stack: Stack, box: Sandbox) -> set[str]:
    """The signs that a sandbox has a way into the host's network stack."""
    process = Path(f"/proc/{vmm_pid(stack, box)}")
    signs = {
        "the guest has a network device": run(box, "ls /sys/class/net").split() != ["lo"],
        "its VMM holds a tap": any("\niff:" in read(f) for f in (process / "fdinfo").iterdir()),
        "its VMM's namespace has a tap": f" {TAP}:" in read(process / "net/dev"),
    }
    return {sign for sign, seen in signs.items() if seen}


@check(
    "offline",
    "An offline guest has no network device, and its VMM no tap, also after a wake",
    control="the same inspection finds both for an ordinary sandbox",
)
def offline(subject: Subject) -> None:
    stack, box = subject.own_stack(), subject.create(offline=True)
    control(len(_links(stack, subject.create())) == 3, "an ordinary sandbox looks offline")
    links = _links(stack, box)
    box.suspend()
    box.wake()
    links |= _links(stack, box)
    expect(not links, f"the sandbox is not offline: {'; '.join(sorted(links))}")


CHECKS = [deny_all, forged_dns, shared_address, private_address, policy_after_restore, offline]
