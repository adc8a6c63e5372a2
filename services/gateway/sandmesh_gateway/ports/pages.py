"""What the platform itself says to a visitor."""

from html import escape

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.http.replies import Reply

HTML = "text/html; charset=utf-8"
ERROR_HEADER = "sandmesh-error"
_HEADERS = (
    ("cache-control", "no-store"),
    ("content-security-policy", "default-src 'none'; frame-ancestors 'none'"),
    # The URL may hold a ticket.
    ("referrer-policy", "no-referrer"),
)
_BAD_GATEWAY = (Reason.CONNECTION_REFUSED, Reason.GUEST_FAILED)


def document(title: str, markup: str) -> str:
    return f"<!doctype html>\n<title>{title}</title>\n<h1>{title}</h1>\n{markup}\n"


def refusal(error: ServiceError, *, for_browser: bool, link: str = "") -> Reply:
    reply = Reply.of(error)
    status = 502 if error.reason in _BAD_GATEWAY else reply.status
    named = (ERROR_HEADER, error.reason.name)
    if not for_browser:
        return Reply(status, reply.body, (*reply.headers, named))
    markup = f"<p>{escape(error.message)}</p>"
    if link:
        markup += f'\n<p><a href="{escape(link)}">Continue to the preview</a></p>'
    retry = [header for header in reply.headers if header[0] == "retry-after"]
    body = document("This preview cannot be shown", markup).encode()
    return Reply(status, body, (*_HEADERS, *retry, named), HTML)


def onward(url: str, cookie: str, *, from_elsewhere: bool) -> Reply:
    """Sends a visitor on to `url`. After a redirect, it would still be another site's request."""
    headers = (*_HEADERS, ("set-cookie", cookie)) if cookie else _HEADERS
    if not from_elsewhere:
        return Reply(303, b"", (*headers, ("location", url)), HTML)
    markup = f'<meta http-equiv="refresh" content="0; url={escape(url)}">'
    return Reply(200, document("Opening the preview", markup).encode(), headers, HTML)
