"""Backs off between tries of a request to the object store."""

from typing import Any

from botocore.exceptions import ConnectionError as NoConnectionError
from botocore.exceptions import HTTPClientError, SSLError

from sandmesh._backoff import Backoff

# No try begins later than this after a request first failed. A suspend's guest is paused meanwhile.
RETRY_SECONDS = 12.0
_DELAY_SECONDS = (0.2, 3.0)
_BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
_BUSY_CODES = ("RequestTimeout", "SlowDown", "InternalError", "BadDigest")


def new_backoff() -> Backoff:
    return Backoff(*_DELAY_SECONDS)


def next_delay(backoff: Backoff) -> float | None:
    """How long to wait for the next try. None once it is time to give up."""
    return backoff.next_delay_within(RETRY_SECONDS)


def is_bad_certificate(error: BaseException | None) -> bool:
    """A connection that is cut during the handshake says nothing of the certificate."""
    return isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error)


def delay_before_retry(
    response: Any, caught_exception: Exception | None, request_dict: dict[str, Any], **_: object
) -> float | None:
    """Answers botocore's `needs-retry` event. Its own policy counts tries, and waits too little."""
    if response is None:
        passing = isinstance(caught_exception, NoConnectionError | HTTPClientError)
        passing &= not is_bad_certificate(caught_exception)
    else:
        code = response[1].get("Error", {}).get("Code")
        passing = response[0].status_code in _BUSY_STATUSES or code in _BUSY_CODES
    if not passing:
        return None
    return next_delay(request_dict["context"].setdefault("sandmesh-backoff", new_backoff()))
