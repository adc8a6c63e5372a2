"""Machines that are network namespaces, routed through the tests' own, with no route out."""

import contextlib
import subprocess
from pathlib import Path

from sandmesh_checks.harness.internet import layout

NETWORK, ROUTER = "192.0.2.0/24", "192.0.2.254"
TABLE = "test_cluster"


def run(*command, input=None):
    subprocess.run(command, input=input, text=True, check=True)


def nft(script):
    run("nft", "-f", "-", input=script)


class Host:
    def __init__(self, number: int, pid: int) -> None:
        self.address, self.link = f"192.0.2.{number}", f"host{number}"
        self.namespace = f"/proc/{pid}/ns/net"
        self.enter = ["nsenter", f"--net={self.namespace}"]

    @contextlib.contextmanager
    def cut_off(self):
        """Packets between it and the cluster's other hosts vanish. It keeps its internet."""
        nft(f"add element ip {TABLE} cut {{ {self.address} }}")
        try:
            yield
        finally:
            nft(f"delete element ip {TABLE} cut {{ {self.address} }}")


@contextlib.contextmanager
def open_host(number: int):
    command = ["unshare", "--net", "sh", "-c", "echo; read forever"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        host = Host(number, holder.pid)
        outside = f"""
            link add {host.link} type veth peer name eth0 netns {holder.pid}
            address add {ROUTER} peer {host.address} dev {host.link}
            link set {host.link} up
        """
        inside = f"""
            link set lo up
            address add {host.address} peer {ROUTER} dev eth0
            link set eth0 up
            route add {NETWORK} via {ROUTER}
            route add {layout.LISTED_RANGE} via {ROUTER}
        """
        run("ip", "-batch", "-", input=outside)
        try:
            run(*host.enter, "ip", "-batch", "-", input=inside)
            yield host
        finally:
            run("ip", "link", "delete", host.link)


@contextlib.contextmanager
def open_router(balanced: str, backends: list[Host]):
    """Connections to `balanced` go to any backend, alive or not, as with kube-proxy."""
    forwarding = Path("/proc/sys/net/ipv4/ip_forward")
    before = forwarding.read_text()
    turns = ", ".join(f"{index} : {host.address}" for index, host in enumerate(backends))
    nft(f"""
        table ip {TABLE} {{
            set cut {{ type ipv4_addr; }}
            chain partition {{
                type filter hook forward priority filter;
                ip saddr @cut ip daddr {NETWORK} drop
                ip daddr @cut ip saddr {NETWORK} drop
            }}
            chain balance {{
                type nat hook output priority -100;
                ip daddr {balanced} dnat to numgen random mod {len(backends)} map {{ {turns} }}
            }}
        }}
    """)
    run("ip", "route", "add", balanced, "dev", backends[0].link)
    forwarding.write_text("1")
    try:
        yield
    finally:
        forwarding.write_text(before)
        run("ip", "route", "delete", balanced)
        nft(f"delete table ip {TABLE}")
