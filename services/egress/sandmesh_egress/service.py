"""Puts the egress service together."""

import asyncio
import os
import resource
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing, closing
from functools import partial

import structlog

from sandmesh.policy import RuleError, parse_rule
from sandmesh_common.errors import StartupError
from sandmesh_common.internal.v1.egress_pb2_grpc import add_EgressServiceServicer_to_server
from sandmesh_common.rpc import Service, serve
from sandmesh_common.settings import Settings
from sandmesh_egress import limits
from sandmesh_egress.api import EgressServicer
from sandmesh_egress.enforcer import Enforcer, Kernel
from sandmesh_egress.kernel.firewall import Firewall, remove_firewall
from sandmesh_egress.kernel.flows import Flows
from sandmesh_egress.kernel.nftables import Nftables, NftablesError
from sandmesh_egress.kernel.packets import PacketReports
from sandmesh_egress.kernel.routes import Routes
from sandmesh_egress.kernel.ruleset import Listeners, packet_mark
from sandmesh_egress.proxy.service import envoy_uid, open_proxy
from sandmesh_egress.resolver.lookups import Lookups
from sandmesh_egress.resolver.server import serve_dns
from sandmesh_egress.resolver.upstream import Upstream
from sandmesh_egress.sandboxes.registry import Roster
from sandmesh_egress.sandboxes.state import node_folder

log = structlog.get_logger()


def _check_host(settings: Settings) -> None:
    if os.geteuid():
        raise StartupError("the egress service changes the firewall: run it as root")
    if shutil.which("nft") is None:
        raise StartupError("nft is missing: install the nftables package")
    if not os.access(settings.egress_sysctl_folder / "lo" / "route_localnet", os.W_OK):
        raise StartupError(
            f"SANDMESH_EGRESS_SYSCTL_FOLDER: {settings.egress_sysctl_folder} is not a writable"
            " mount of /proc/sys/net/ipv4/conf"
        )
    for rule in settings.egress_deny:
        try:
            parse_rule(rule, deny=True)
        except RuleError as error:
            raise StartupError(f"SANDMESH_EGRESS_DENY: {error}") from None


async def _every(seconds: float, chore: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(seconds)
        try:
            chore()
        except (NftablesError, OSError) as error:
            log.warning("a periodic check failed", check=chore.__name__, error=str(error))


def _remove(settings: Settings, nftables: Nftables) -> None:
    remove_firewall(settings, nftables, node_folder(settings))
    shutil.rmtree(node_folder(settings), ignore_errors=True)


async def remove_all(settings: Settings) -> None:
    """Removes what a stopped service left in the kernel, which closes all of its slots."""
    with closing(Nftables()) as nftables:
        _remove(settings, nftables)


async def main(settings: Settings) -> None:
    _check_host(settings)
    # Every lookup and DNS connection holds a descriptor.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    async with AsyncExitStack() as stack:
        nftables = stack.enter_context(closing(Nftables()))
        reports = stack.enter_context(closing(PacketReports(int(settings.stack_id, 16))))
        flows = stack.enter_context(closing(Flows(packet_mark(settings))))
        routes = stack.enter_context(closing(Routes()))
        roster = Roster(settings.make_state_dir("egress"))
        stack.callback(roster.save_names)
        lookups = await stack.enter_async_context(
            aclosing(Lookups(roster, Upstream(settings.egress_dns)))
        )
        proxy = await stack.enter_async_context(open_proxy(settings, lookups))
        dns_ports = await stack.enter_async_context(
            serve_dns(proxy.address, roster, lookups.resolve, settings.egress_dns_rate)
        )
        listeners = Listeners(proxy.address, *dns_ports, reports.group, envoy_uid(settings))
        firewall = Firewall(settings, nftables, listeners, node_folder(settings))
        enforcer = Enforcer(settings, roster, Kernel(firewall, flows, routes, reports), proxy)
        try:
            enforcer.resume()
        except NftablesError as error:
            raise StartupError(
                f"cannot load the firewall, which needs Linux 5.15 and nftables 1.0: {error}"
            ) from None
        lookups.start(enforcer)

        @stack.callback
        def leave() -> None:
            # With a slot enforced, the rules stay: its VM outlives this process.
            enforcer.watch()
            if not roster.all():
                _remove(settings, nftables)

        loop = asyncio.get_running_loop()
        loop.add_reader(reports.fileno(), enforcer.read_reports, limits.PACKETS_PER_TURN)
        stack.callback(loop.remove_reader, reports.fileno())
        servicer = EgressServicer(enforcer, roster, proxy.issuer)
        register = partial(add_EgressServiceServicer_to_server, servicer)
        await stack.enter_async_context(serve(settings, Service.EGRESS, {Service.WORKER: register}))
        log.info("ready", slots=len(roster.all()))
        async with asyncio.TaskGroup() as chores:
            chores.create_task(_every(limits.WATCH_SECONDS, enforcer.watch))
            chores.create_task(_every(limits.PIN_SWEEP_SECONDS, enforcer.expire_pins))
            chores.create_task(_every(limits.NAME_SAVE_SECONDS, roster.save_names))
