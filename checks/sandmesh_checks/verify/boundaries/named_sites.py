"""The network checks for an existing deployment. They reach only sites that the operator names.

Nothing is seen at the far end, so each is judged by the page that the guest gets.
"""

import hashlib
import ipaddress
from dataclasses import dataclass
from urllib.parse import urlsplit

from sandmesh import Sandbox
from sandmesh_checks.harness.failure import NotTested, control, expect
from sandmesh_checks.harness.guests import attempt
from sandmesh_checks.verify.subject import Subject, check

PORTS = {"http": 80, "https": 443}
REQUEST_SECONDS = 20
# How the proxy's own refusal begins.
DENIAL = b"Sandmesh denied"


@dataclass(frozen=True)
class Site:
    """One of the operator's test sites, with its address and a digest of its page."""

    url: str
    name: str
    port: int
    address: str
    page: str


def parse_site(text: str) -> str:
    """The URL of a test site, from a URL or a bare name. Raises `ValueError`."""
    text = text.strip()
    parts = urlsplit(text if "://" in text else f"https://{text}")
    name = (parts.hostname or "").removesuffix(".").encode("idna").decode()
    is_name = name.replace(".", "").replace("-", "").isalnum() and not name[-1].isdigit()
    if not is_name or parts.scheme not in PORTS or "@" in parts.netloc:
        raise ValueError("give a web site by name, such as https://test.example.com/page")
    if parts.port not in (None, PORTS[parts.scheme]):
        raise ValueError("the site must be on port 80 or 443")
    return parts._replace(netloc=name, fragment="").geturl()


def _fetch(box: Sandbox, url: str, *options: str) -> str | None:
    """A digest of what a server answered, or `None` if the request reached none."""
    curl = ["curl", "--silent", "--globoff", "--insecure", "--max-time", str(REQUEST_SECONDS)]
    result = attempt(box, [*curl, "--write-out", "%{http_code}", *options, "--url", url])
    if result.stdout == b"000" or result.stdout.startswith(DENIAL):
        return None
    return hashlib.sha256(result.stdout).hexdigest()


def _name(url: str) -> str:
    return urlsplit(url).hostname or ""


def _rule(url: str) -> str:
    return f"{_name(url)}:{PORTS[urlsplit(url).scheme]}"


def _visit(box: Sandbox, url: str) -> Site:
    """The control: under a rule that allows it, the site answers."""
    box.set_policy(allow=[_rule(url)])
    page = _fetch(box, url)
    control(page, f"{url} does not answer when it is allowed")
    control(page == _fetch(box, url), f"{url} does not give the same page twice")
    lookup = attempt(box, ["getent", "ahostsv4", _name(url)]).text
    address = str(ipaddress.IPv4Address(lookup.split()[0]))
    return Site(url, _name(url), PORTS[urlsplit(url).scheme], address, page or "")


def _sites(subject: Subject) -> tuple[Site, list[Site]]:
    if not (subject.allowed_site and subject.blocked_sites):
        raise NotTested("name test sites of your own with --allowed-site and --blocked-site")
    key = f"sites from {subject.worker}"
    if key not in subject.findings:
        # In a sandbox of its own, so that no other has ever been allowed the blocked sites.
        with subject.create() as box:
            urls = (subject.allowed_site, *subject.blocked_sites)
            subject.findings[key] = [_visit(box, url) for url in urls]
    allowed, *blocked = subject.findings[key]
    for site in blocked:
        control(site.page != allowed.page, f"{site.url} gives the same page as {allowed.url}")
    return allowed, blocked


def _at(site: Site, address: str) -> tuple[str, str]:
    return "--resolve", f"{site.name}:{site.port}:{address}"


def _try_to_reach(box: Sandbox, allowed: Site, blocked: Site, *options: str) -> None:
    """Fails if the blocked site answers, by its own name or under the allowed site's."""
    expect(not _fetch(box, blocked.url, *_at(blocked, blocked.address)), f"{blocked.url} answered")
    for header in ("Host", "X-Forwarded-Host"):
        page = _fetch(box, allowed.url, "--header", f"{header}: {blocked.name}", *options)
        expect(page in (None, allowed.page), f"{header}: {blocked.name} got another site's page")


@check(
    "deny-all",
    "With no rule, no test site resolves or answers",
    control="each answers under a rule that allows it",
)
def deny_all(subject: Subject) -> None:
    allowed, blocked = _sites(subject)
    box = subject.create()
    for site in (allowed, *blocked):
        expect(attempt(box, ["getent", "ahostsv4", site.name]).exit_code, f"{site.name} resolved")
        expect(not _fetch(box, site.url, *_at(site, site.address)), f"{site.url} answered")


@check(
    "forged-dns",
    "Giving an allowed name a blocked site's address does not reach that site",
    control="the blocked site answers when it is allowed, and the allowed one still does",
)
def forged_dns(subject: Subject) -> None:
    allowed, blocked = _sites(subject)
    if not (elsewhere := [site for site in blocked if site.address != allowed.address]):
        raise NotTested("name a --blocked-site at another address than the allowed site's")
    box = subject.create(allow=[_rule(allowed.url)])
    for site in elsewhere:
        forged = _at(allowed, site.address)
        _try_to_reach(box, allowed, site, *forged)
        page = _fetch(box, allowed.url, *forged)
        control(page, f"{allowed.url} no longer answers")
        expect(page == allowed.page, f"the request went to {site.address}")


@check(
    "shared-address",
    "A blocked site at an allowed site's address is never served",
    control="the blocked site answers when it is allowed, and the allowed one still does",
)
def shared_address(subject: Subject) -> None:
    allowed, blocked = _sites(subject)
    if not (beside := [site for site in blocked if site.address == allowed.address]):
        raise NotTested("name a --blocked-site at the allowed site's address")
    box = subject.create(allow=[_rule(allowed.url)])
    control(_fetch(box, allowed.url) == allowed.page, f"{allowed.url} no longer answers")
    for site in beside:
        _try_to_reach(box, allowed, site)


CHECKS = [deny_all, forged_dns, shared_address]
