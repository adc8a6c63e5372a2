"""Tells the user what the network policy denied, and which rules would allow it."""

import shlex
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING

from sandmesh.cli.printing import complain
from sandmesh.records import EgressLogEntry

if TYPE_CHECKING:
    from sandmesh.v1 import network_pb2

# The guest chose the names, and can make up any number of them.
MAX_HINTED_RULES = 8


def rules_for(entries: Iterable[EgressLogEntry]) -> list[str]:
    """Returns allow rules for the entries that another rule would have let through."""
    from sandmesh.policy import suggest

    return suggest(_messages(entries))


def report_handshakes(entries: Iterable[EgressLogEntry]) -> None:
    """Says what to do if a client did not trust the proxy."""
    from sandmesh.policy import handshake_hint

    if hint := handshake_hint(_messages(entries)):
        complain(hint)


def _messages(entries: Iterable[EgressLogEntry]) -> "list[network_pb2.EgressLogEntry]":
    from sandmesh._convert import to_message
    from sandmesh.v1 import network_pb2

    return [to_message(network_pb2.EgressLogEntry, **vars(entry)) for entry in entries]


def report(denied: Sequence[EgressLogEntry], advise: Callable[[list[str]], str]) -> None:
    """Says what was denied. `advise` gets the rules that would help, quoted for a shell."""
    if not denied:
        return
    from sandmesh.policy import Why

    report_handshakes(denied)
    if not (denied := [entry for entry in denied if entry.reason != Why.HANDSHAKE_FAILED]):
        return
    if rules := [shlex.quote(rule) for rule in rules_for(denied)[:MAX_HINTED_RULES]]:
        complain(f"the network policy denied some traffic; to allow it, {advise(rules)}")
    else:
        last = denied[-1]
        destination = f"{last.host}:{last.port}" if last.port else last.host
        complain(f"the network policy denied {destination} ({last.reason})")
