"""Network policies: their rules and their decisions. Nothing here does I/O.

The client, the controller and the egress service all use it, so they agree on every rule.
"""

from sandmesh.policy.addresses import (
    NON_PUBLIC_NETWORKS,
    AddressClass,
    classify_address,
    is_reachable,
)
from sandmesh.policy.advice import (
    Explanation,
    describe,
    explain,
    explain_denial,
    handshake_hint,
    suggest,
)
from sandmesh.policy.compiler import compile_policy
from sandmesh.policy.decisions import ALLOW_PUBLIC, CompiledPolicy, Decision, Why
from sandmesh.policy.errors import RuleError
from sandmesh.policy.files import read_policy_file
from sandmesh.policy.names import (
    InvalidNameError,
    NamePattern,
    parse_authority,
    parse_host,
    parse_labels,
    parse_name,
)
from sandmesh.policy.rules import WEB_PORTS, Mode, Protocol, Rule
from sandmesh.policy.secrets import (
    DEFAULT_SECRET_HEADER,
    check_attachment,
    check_secret,
    check_secret_value,
    parse_secret_hosts,
)
from sandmesh.policy.short_form import canonical_rule, parse_rule

__all__ = [
    "ALLOW_PUBLIC",
    "DEFAULT_SECRET_HEADER",
    "NON_PUBLIC_NETWORKS",
    "WEB_PORTS",
    "AddressClass",
    "CompiledPolicy",
    "Decision",
    "Explanation",
    "InvalidNameError",
    "Mode",
    "NamePattern",
    "Protocol",
    "Rule",
    "RuleError",
    "Why",
    "canonical_rule",
    "check_attachment",
    "check_secret",
    "check_secret_value",
    "classify_address",
    "compile_policy",
    "describe",
    "explain",
    "explain_denial",
    "handshake_hint",
    "is_reachable",
    "parse_authority",
    "parse_host",
    "parse_labels",
    "parse_name",
    "parse_rule",
    "parse_secret_hosts",
    "read_policy_file",
    "suggest",
]
