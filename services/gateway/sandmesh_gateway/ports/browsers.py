"""Reads cookies and origin headers, and finds the credentials that a guest must not see."""

from collections.abc import Mapping
from urllib.parse import quote

from sandmesh_common.errors import ServiceError
from sandmesh_common.previews import PreviewSite
from sandmesh_gateway.auth import callers

COOKIE_NAME = "sandmesh-preview"


def cookie_name(site: PreviewSite) -> str:
    """The name of the preview cookie, which over HTTPS has the `__Host-` prefix.

    With the prefix, browsers refuse a copy from a sibling. Not all allow it on localhost.
    """
    return f"__Host-{COOKIE_NAME}" if site.scheme == "https" else COOKIE_NAME


def set_cookie(site: PreviewSite, value: str, seconds: float) -> str:
    """The value of the `Set-Cookie` header for the preview cookie."""
    secure = "; Secure" if site.scheme == "https" else ""
    attributes = f"Path=/; Max-Age={max(1, round(seconds))}; HttpOnly; SameSite=Strict{secure}"
    return f"{cookie_name(site)}={value}; {attributes}"


def preview_cookies(header: str) -> list[str]:
    """The values of the preview cookies in a `Cookie` header.

    There can be several, since a sibling's script can set one for the whole domain.
    """
    pairs = (pair.strip(" \t").partition("=") for pair in header.split(";"))
    return [value for name, _, value in pairs if COOKIE_NAME in name.lower()]


def is_cross_origin(headers: Mapping[str, str], origin: str) -> bool:
    """Whether another origin's page made a browser send this.

    SameSite cannot tell, since previews under one domain are one site. A WebSocket's handshake
    may have only `Origin`.
    """
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    return headers.get("origin", origin).lower() != origin


def is_platform_credential(authorization: str) -> bool:
    """Whether an `Authorization` header holds a Sandmesh API key or token.

    It goes by form alone, so that an expired or revoked one is withheld too.
    """
    for word in authorization.replace(",", " ").split():
        try:
            if word.startswith("smk_") or callers.signing_key_id(word).startswith("sig_"):
                return True
        except ServiceError:
            continue
    return False


def own_url(origin: str, path: str) -> str:
    """A URL on `origin`, whatever `path` holds."""
    return f"{origin}/{quote(path.removeprefix('/'), safe='/?#[]@!$&()*+,;=:%')}"
