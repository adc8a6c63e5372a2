"""Notices a firewall of the host's that would drop sandboxes' traffic.

A packet must pass every table, so our own accept rules cannot override another table's drop.
"""

import json
from typing import Any

from sandmesh_common.host.findings import Finding
from sandmesh_common.settings.egress import SLOT_INTERFACE_PREFIX
from sandmesh_local.stack.processes import output_of

_SLOTS = f"{SLOT_INTERFACE_PREFIX}+"
_EFFECT = {
    "input": "sandboxes run, but get no DNS, HTTP or HTTPS, whatever their policy allows",
    "forward": "rules for address ranges and for plain TCP or UDP ports pass nothing (rules for "
    "HTTP and HTTPS sites are not affected)",
}
_USUAL_OWNER = {"input": "ufw's", "forward": "Docker's or ufw's"}
_IPTABLES_FIX = {
    "input": f"iptables -I INPUT -i {_SLOTS} -j ACCEPT",
    "forward": f"iptables -I FORWARD -i {_SLOTS} -j ACCEPT && "
    f"iptables -I FORWARD -o {_SLOTS} -j ACCEPT",
}


def check_firewall() -> list[Finding]:
    ruleset = output_of("nft", "--json", "--terse", "list", "ruleset")
    if ruleset is None:
        return [
            Finding(
                "firewall",
                "warning",
                "the firewall was not checked",
                "install nftables, and use sudo",
            )
        ]
    try:
        entries = json.loads(ruleset)["nftables"]
    except ValueError:
        detail = "the firewall was not checked, since `nft --json` printed something else"
        return [Finding("firewall", "warning", detail, "update nftables")]
    findings = check_nftables(entries)
    # Listing a legacy table would load it, so first see whether it is in use.
    if "filter" in _legacy_tables():
        findings += check_legacy(output_of("iptables-legacy", "--list-rules") or "")
    return findings or [Finding("firewall", "ok", "no other firewall drops sandboxes' traffic")]


def check_nftables(entries: list[dict[str, Any]]) -> list[Finding]:
    """Finds other tables' chains that drop sandboxes' traffic, in `nft --json` output."""
    rules = [entry["rule"] for entry in entries if "rule" in entry]
    findings = []
    for chain in (entry["chain"] for entry in entries if "chain" in entry):
        family, table, hook = chain["family"], chain["table"], chain.get("hook")
        if hook not in _EFFECT or family not in ("ip", "inet") or table.startswith("sandmesh"):
            continue
        in_table = [rule for rule in rules if (rule["family"], rule["table"]) == (family, table)]
        own = [rule["expr"] for rule in in_table if rule["chain"] == chain["name"]]
        if chain.get("policy") != "drop" and not (own and _refuses_all(own[-1])):
            continue
        if any(_accepts_slots(rule["expr"]) for rule in _reachable(chain["name"], in_table)):
            continue
        place = f"{family} {table} {chain['name']}"
        if (family, table, chain["name"]) == ("ip", "filter", hook.upper()):
            command = _IPTABLES_FIX[hook]
        else:
            sides = ("iifname", "oifname") if hook == "forward" else ("iifname",)
            command = " && ".join(
                f"nft insert rule {place} {side} '{SLOT_INTERFACE_PREFIX}*' accept"
                for side in sides
            )
        findings.append(_dropping(f"the chain {place}", hook, command))
    return findings


def check_legacy(listing: str) -> list[Finding]:
    """Finds chains that drop sandboxes' traffic, in `iptables-legacy --list-rules` output."""
    lines = listing.splitlines()
    return [
        _dropping(f"the iptables chain {hook.upper()}", hook, _IPTABLES_FIX[hook])
        for hook in _EFFECT
        if f"-P {hook.upper()} DROP" in lines
        and f"-A {hook.upper()} -i {_SLOTS} -j ACCEPT" not in lines
    ]


def _dropping(chain: str, hook: str, command: str) -> Finding:
    detail = f"{chain} drops by default, as {_USUAL_OWNER[hook]} does, so {_EFFECT[hook]}"
    return Finding("firewall", "failed", detail, f"as root, run `{command}`, now and at each boot")


def _reachable(chain: str, rules: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The rules of a chain, and of those that it jumps to."""
    names = [chain]
    for name in names:
        for statement in (s for rule in rules if rule["chain"] == name for s in rule["expr"]):
            jump = statement.get("jump") or statement.get("goto")
            if jump and jump["target"] not in names:
                names.append(jump["target"])
    return [rule for rule in rules if rule["chain"] in names]


def _refuses_all(statements: list[dict[str, Any]]) -> bool:
    kinds = {kind for statement in statements for kind in statement} - {"counter", "log"}
    return kinds in ({"drop"}, {"reject"})


def _accepts_slots(statements: list[dict[str, Any]]) -> bool:
    from_slots = {"op": "==", "left": {"meta": {"key": "iifname"}}}
    from_slots["right"] = f"{SLOT_INTERFACE_PREFIX}*"
    return {"match": from_slots} in statements and {"accept": None} in statements


def _legacy_tables() -> list[str]:
    try:
        with open("/proc/net/ip_tables_names") as names:
            return names.read().split()
    except OSError:
        return []
