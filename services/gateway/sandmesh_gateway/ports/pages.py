"""The error and redirect pages that the gateway itself serves to a preview's visitor."""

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


def error_reply(error: ServiceError, *, for_browser: bool, link: str = "") -> Reply:
    """An error as an HTML page for a browser, or else as JSON."""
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


def redirect(url: str, cookie: str, *, cross_origin: bool) -> Reply:
    """Redirects a visitor to `url`.

    A cross-origin visit gets a page that refreshes, since after an HTTP redirect it would still be
    another site's request.
    """
    headers = (*_HEADERS, ("set-cookie", cookie)) if cookie else _HEADERS
    if not cross_origin:
        return Reply(303, b"", (*headers, ("location", url)), HTML)
    markup = f'<meta http-equiv="refresh" content="0; url={escape(url)}">'
    return Reply(200, document("Opening the preview", markup).encode(), headers, HTML)
