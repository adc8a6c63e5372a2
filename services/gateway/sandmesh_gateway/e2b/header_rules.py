"""Translates E2B's rules that add headers to a sandbox's inline secrets, and back.

Each header of each host is one secret. No error here quotes a header's value.
"""

import hashlib
import itertools
from collections.abc import Iterable, Mapping, Sequence

from sandmesh.policy import RuleError, check_secret, parse_secret_hosts
from sandmesh.policy.limits import MAX_SECRETS_PER_SANDBOX
from sandmesh.policy.secrets import SecretHost
from sandmesh.v1.network_pb2 import SECRET_FORMAT_BEARER, SECRET_FORMAT_RAW, SecretAttachment
from sandmesh.v1.secrets_pb2 import Secret
from sandmesh_common.fields import quoted
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.bodies import Body
from sandmesh_gateway.e2b.errors import invalid, unsupported

# What a sandbox's info shows for a value. An update that sends it back keeps the value.
HIDDEN = "${sandmesh.hidden}"
_NAME_PREFIX = "e2b-rule-"


class _Transform(Body):
    headers: dict[str, str] | None = None


class HostRule(Body):
    """What is done to the requests to one host."""

    transform: _Transform | None = None


def is_rule(attachment: SecretAttachment) -> bool:
    return attachment.HasField("inline") and attachment.secret.startswith(_NAME_PREFIX)


def attachments_of(
    rules: Mapping[str, list[HostRule]] | None, current: Sequence[SecretAttachment] = ()
) -> list[SecretAttachment]:
    """A sandbox's attachments with these rules in place of its own. Its others stay."""
    by_host = _headers_by_host(rules or {})
    _check_overlaps(by_host)
    old = {each.secret: each for each in current if is_rule(each)}
    # The proxy lets the last of two secrets win, so the most specific host goes last.
    hosts = sorted(by_host, key=lambda host: (not host.pattern.wildcard, len(host.pattern.name)))
    new = [_attachment(host, *each, old) for host in hosts for each in by_host[host].values()]
    whole = [*itertools.filterfalse(is_rule, current), *new]
    if len(whole) > MAX_SECRETS_PER_SANDBOX:
        raise invalid(f"a sandbox has at most {MAX_SECRETS_PER_SANDBOX} header rules and secrets")
    return whole


def view_of(attachments: Iterable[SecretAttachment]) -> dict[str, object]:
    """The `rules` of a sandbox's network options, if it has any."""
    by_host: dict[str, dict[str, str]] = {}
    for attachment in filter(is_rule, attachments):
        for host in attachment.inline.hosts:
            by_host.setdefault(host, {})[attachment.inline.header] = HIDDEN
    rules = {host: [{"transform": {"headers": headers}}] for host, headers in by_host.items()}
    return {"rules": rules} if rules else {}


def _headers_by_host(
    rules: Mapping[str, list[HostRule]],
) -> dict[SecretHost, dict[str, tuple[str, str]]]:
    """Each header's name and value, by its name in lower case."""
    if len(rules) > limits.MAX_NETWORK_ENTRIES:
        raise invalid(f"rules has more than {limits.MAX_NETWORK_ENTRIES} hosts")
    by_host: dict[SecretHost, dict[str, tuple[str, str]]] = {}
    for text, host_rules in rules.items():
        try:
            (host,) = parse_secret_hosts([text])
        except RuleError as error:
            raise invalid(f"rules has the host {quoted(text)}: {error.cause}") from None
        headers = by_host.setdefault(host, {})
        for rule in host_rules:
            for name, value in ((rule.transform and rule.transform.headers) or {}).items():
                headers[name.lower()] = (name, value)
    return by_host


def _check_overlaps(by_host: Mapping[SecretHost, Mapping[str, object]]) -> None:
    """On E2B, a host gets only the headers of its most specific rule. Here it gets every rule's."""
    for wide, narrow in itertools.permutations(by_host, 2):
        covers = wide.pattern.wildcard and wide.matches(narrow.pattern.name, narrow.port)
        if covers and (leaked := by_host[wide].keys() - by_host[narrow].keys()):
            raise unsupported(
                f"keeping the header {quoted(min(leaked))} of {wide} from {narrow}",
                "give both that header, or name each host instead of the wildcard",
            )


def _attachment(
    host: SecretHost, header: str, value: str, old: Mapping[str, SecretAttachment]
) -> SecretAttachment:
    name = _NAME_PREFIX + hashlib.sha256(f"{host} {header.lower()}".encode()).hexdigest()[:32]
    where = f"the header {quoted(header)} for {host}"
    if value == HIDDEN:
        if name not in old:
            raise invalid(f"{where} has no value to keep; give the real one")
        return old[name]
    if "${e2b." in value:
        raise unsupported(f"E2B's secrets and identity tokens, as in {where}", "give the value")
    # Apart from its scheme, so that a response that echoes the token alone loses it too.
    token = value.strip().removeprefix("Bearer ")
    form = SECRET_FORMAT_RAW if token == value.strip() else SECRET_FORMAT_BEARER
    attachment = SecretAttachment(secret=name)
    inline = attachment.inline
    inline.value, inline.header, inline.format = token, header, form
    inline.hosts.append(str(host))
    try:
        # Here too, so that an update fails before it has changed the policy.
        check_secret(Secret(value=token, hosts=inline.hosts, header=header or " "))
    except RuleError as error:
        raise invalid(f"{where}: {error.cause}") from None
    return attachment
