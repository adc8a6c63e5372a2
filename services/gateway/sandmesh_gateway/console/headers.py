"""The response headers that confine the console's pages, which show what hostile guests wrote."""

import re
from urllib.parse import urlsplit

_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    # No policy can be made either, so no string ever becomes markup.
    "trusted-types 'none'",
)
_ISOLATION = (
    # A preview that the console opens gets no handle on its window.
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    ("origin-agent-cluster", "?1"),
    # The address may hold an OIDC code.
    ("referrer-policy", "no-referrer"),
    ("x-content-type-options", "nosniff"),
)
_POLICY_HOST = re.compile(r"[a-z0-9.-]+")


def security_headers(data_url: str) -> tuple[tuple[str, str], ...]:
    """The headers of a page that may call only its own origin and the data plane."""
    connect = f"connect-src 'self' {_source(data_url)}" if data_url else "connect-src 'self'"
    return (("content-security-policy", "; ".join((*_POLICY, connect))), *_ISOLATION)


def _source(url: str) -> str:
    """A URL's origin, as a policy names it."""
    parts = urlsplit(url)
    # A policy has no syntax for an IPv6 address, so then only the port confines the page.
    host = parts.hostname if _POLICY_HOST.fullmatch(parts.hostname or "") else "*"
    return f"{parts.scheme}://{host}" + (f":{parts.port}" if parts.port else "")
