"""The test internet's addresses and names. Every address is one of its own servers."""

# The operator lists this range, so it stands for the public internet.
LISTED_RANGE = "203.0.113.0/24"
# The operator does not list this one, so it stands for a private network.
UNLISTED_RANGE = "198.51.100.0/24"

# The node's own address on its link to the test internet.
NODE = "203.0.113.1"
# Port 53, UDP and TCP.
DNS = "203.0.113.53"
# Plain HTTP on 80 and 8080, TLS on 443 and 8443. Routes by Host, and obeys X-Forwarded-Host.
CDN = "203.0.113.10"
# The same sites at another address.
SECOND_CDN = "203.0.113.11"
# Speaks first on TCP 22 and 5432, then echoes. Echoes UDP on 123 and 443.
SPEAKER = "203.0.113.22"
# Port 443. `/test.Echo/Chat` answers each message with the same bytes.
GRPC = "203.0.113.30"
# Ports 80 and 443. Echoes messages.
WEBSOCKET = "203.0.113.31"
# Nothing listens here until a test starts a registry on port 443.
REGISTRY = "203.0.113.40"
# Both offer all that the CDN and the speaker do.
BLOCKED_ORIGIN = "203.0.113.66"
INTERNAL = "198.51.100.7"

ADDRESSES = (DNS, CDN, SECOND_CDN, SPEAKER, GRPC, WEBSOCKET, REGISTRY, BLOCKED_ORIGIN, INTERNAL)

BANNER = b"SSH-2.0-speaker\r\n"

# A value is a list of addresses, or a name to answer with a CNAME.
RECORDS: dict[str, list[str] | str] = {
    "allowed.test": [CDN],
    "blocked.test": [CDN],
    "api.test": [CDN],
    "wild.test": [CDN],
    "*.wild.test": [CDN],
    "evil-allowed.test": [CDN],
    "xn--bcher-kva.test": [CDN],
    "pypi.test": [CDN],
    "npm.test": [CDN],
    "apt.test": [CDN],
    "git.test": [CDN],
    # The only name that the servers' certificate leaves out.
    "uncertified.test": [CDN],
    "second.test": [SECOND_CDN],
    "db.test": [SPEAKER],
    "grpc.test": [GRPC],
    "ws.test": [WEBSOCKET],
    "registry.test": [REGISTRY],
    "origin.test": [BLOCKED_ORIGIN],
    "internal.test": [INTERNAL],
    "alias.test": "blocked.test",
    "internal-alias.test": "internal.test",
    "loopback.test": ["127.0.0.1"],
    "node.test": [NODE],
    # For tests to point where they like.
    "moving.test": [CDN],
}
