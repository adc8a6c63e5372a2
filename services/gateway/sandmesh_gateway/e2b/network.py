"""Translates E2B's network options to a native policy, and back.

In E2B everything is open, a deny is a range, and an allow wins. Here a deny wins, so exceptions are
cut out of the denied ranges. What cannot be said exactly is refused, never widened or narrowed.
"""

import ipaddress
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Field

from sandmesh.policy.limits import MAX_RULES
from sandmesh.v1.network_pb2 import NetworkPolicy, NetworkRule
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.bodies import Body
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.header_rules import HostRule

Range = ipaddress.IPv4Network | ipaddress.IPv6Network
Entries = Annotated[list[str], Field(max_length=limits.MAX_NETWORK_ENTRIES)]

EVERYTHING = "0.0.0.0/0"


class Egress(Body):
    """The network options that a create and an update share."""

    allow_out: Entries | None = None
    deny_out: Entries | None = None
    rules: dict[str, list[HostRule]] | None = None
    egress_proxy: Any = None
    dns_servers: Any = None


class NewNetwork(Egress):
    """The network options of a create."""

    allow_public_traffic: bool | None = None
    expose_localhost_ports: bool | None = None
    mask_request_host: Any = None
    https_ports: Any = None


class NetworkUpdate(Egress):
    """The body of a request that replaces a sandbox's network rules."""

    internet: bool | None = Field(None, alias="allow_internet_access")


def policy_of(egress: Egress, internet: bool | None, *, may_write: bool) -> NetworkPolicy | None:
    """The native policy for these options, or `None` for the project's default.

    The controller checks the right to give rules.
    """
    egress.refuse("egress_proxy", "dns_servers")
    allowed = {entry: _range(entry) for entry in egress.allow_out or ()}
    denied = [_denied(entry) for entry in egress.deny_out or ()]
    everything = ipaddress.ip_network(EVERYTHING)
    if everything in allowed.values():
        return NetworkPolicy(allow_public=True)
    if internet is False or everything in denied:
        return NetworkPolicy(allow=[rule for each in allowed.items() for rule in _allows(*each)])
    if not allowed and not denied:
        # Older clients always ask for the internet, so that cannot count as writing a policy.
        return NetworkPolicy(allow_public=True) if may_write else None
    # `allow_public` does not reach these. They need a rule, and the operator's consent.
    private: list[str] = []
    for entry, addresses in allowed.items():
        # With nothing denied, what looks like an allowlist would open everything.
        if addresses is None or not egress.deny_out:
            raise invalid(f"allowOut has {entry[:80]!r}, so denyOut must have {EVERYTHING}")
        if not addresses.is_global:
            private += _allows(entry, addresses)
        denied = [part for whole in denied for part in _without(whole, addresses)]
        if len(denied) > MAX_RULES:
            raise invalid(f"denyOut, less allowOut, is more than {MAX_RULES} ranges")
    # Guests have no IPv6, so all of it is denied already.
    return NetworkPolicy(
        allow_public=True, allow=private, deny=[str(each) for each in denied if each.version == 4]
    )


def view_of(policy: NetworkPolicy) -> dict[str, object]:
    """A native policy as E2B's network options."""
    denies = [rule for rule in policy.effective_rules if rule.action == NetworkRule.ACTION_DENY]
    allows = [rule for rule in policy.effective_rules if rule.action != NetworkRule.ACTION_DENY]
    rest = [] if policy.allow_public else [EVERYTHING]
    return {
        "allowOut": list(dict.fromkeys(map(_entry_of, allows))),
        "denyOut": [*(rule.text for rule in denies), *rest],
    }


def _range(entry: str) -> Range | None:
    try:
        return ipaddress.ip_network(entry.strip(), strict=False)
    except ValueError:
        return None


def _denied(entry: str) -> Range:
    if (addresses := _range(entry)) is None:
        raise invalid(f"denyOut takes addresses and ranges, unlike {entry[:80]!r}")
    return addresses


def _without(whole: Any, hole: Any) -> Iterable[Range]:
    if whole.version != hole.version or not whole.overlaps(hole):
        return [whole]
    return [] if whole.subnet_of(hole) else sorted(whole.address_exclude(hole))


def _allows(entry: str, addresses: Range | None) -> list[str]:
    """The native rules for an entry of `allowOut`. An address opens every port, as on E2B."""
    if addresses is None:
        return [entry]
    if addresses.version != 4:
        raise unsupported(f"IPv6, as in {entry[:80]!r}")
    return [f"{addresses}:*", f"{addresses}:* udp"]


def _entry_of(rule: NetworkRule) -> str:
    return rule.text.partition(":")[0] if rule.every_port else rule.text
