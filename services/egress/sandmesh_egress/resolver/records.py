"""Decides a question for a record other than an address, such as SRV or TXT.

These lead nowhere by themselves: a name inside one is looked up, and judged, like any other.
"""

from dns.rdatatype import RdataType

from sandmesh.policy import CompiledPolicy, Decision, Why

# Not AAAA, since no IPv6 leaves a sandbox. Not HTTPS or SVCB, which carry unvetted addresses, and
# keys that would hide a TLS name from the proxy.
RELAYED_TYPES = frozenset(
    RdataType[name] for name in ("CAA", "CNAME", "MX", "NS", "SOA", "SRV", "TXT")
)

# A rule for a host covers these names under it. The list is fixed, since labels that the guest
# could make up would carry its data to the host's name servers.
_TCP_SERVICES = (
    *("amqp", "amqps", "caldav", "caldavs", "carddav", "carddavs", "etcd-client"),
    *("etcd-client-ssl", "grpc", "grpclb", "http", "https", "imap", "imaps", "kerberos", "ldap"),
    *("ldaps", "matrix", "matrix-fed", "minecraft", "mongodb", "mqtt", "mysql", "mysqlx", "nats"),
    *("pop3", "pop3s", "postgresql", "redis", "secure-mqtt", "sip", "sips", "smtp", "ssh"),
    *("submission", "submissions", "xmpp-client", "xmpp-server"),
)
_UDP_SERVICES = ("kerberos", "ntp", "sip", "stun", "turn")
_PREFIXES = {
    RdataType.SRV: (
        *(f"_{service}._tcp." for service in _TCP_SERVICES),
        *(f"_{service}._udp." for service in _UDP_SERVICES),
    ),
    RdataType.TXT: ("_dmarc.", "_grpc_config."),
}


def decide(policy: CompiledPolicy, name: str, rdtype: RdataType) -> Decision:
    """Decides a question by its name, or for a well-known service, by the host that it is under."""
    own = policy.decide_lookup(name)
    prefix = next((each for each in _PREFIXES.get(rdtype, ()) if name.startswith(each)), None)
    has_own_rule = not own.wildcard and own.reason is not Why.NO_RULE
    if prefix is None or has_own_rule:
        return own
    of_host = policy.decide_lookup(name.removeprefix(prefix))
    return own if of_host.reason is Why.NO_RULE else of_host


def host_of(name: str) -> str:
    """The name without its leading service labels."""
    while name.startswith("_") and "." in name:
        name = name.partition(".")[2]
    return name
