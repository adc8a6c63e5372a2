"""Downloads a URL for `ADD`. A build runs this in its guest, and so under its network policy.

Standard input is JSON with the `url` and its `authorization`. The output is a line with the file's
time of change, and then its content.
"""

import email.utils
import http.client
import json
import shutil
import ssl
import sys
import urllib.error
import urllib.request

_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_SILENCE_SECONDS = 300
_PIECE_BYTES = 1 << 18


def download(url: str, authorization: str) -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.load_verify_locations(_BUNDLE)
    opener = urllib.request.OpenerDirector()
    # No others, so that a redirect leads to nothing but HTTP.
    for handler in (
        urllib.request.HTTPHandler(),
        urllib.request.HTTPSHandler(context=tls),
        urllib.request.HTTPRedirectHandler(),
        urllib.request.HTTPDefaultErrorHandler(),
        urllib.request.HTTPErrorProcessor(),
        urllib.request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    request = urllib.request.Request(url, headers={"User-Agent": "sandmesh"})
    if authorization:
        request.add_unredirected_header("Authorization", authorization)
    with opener.open(request, timeout=_SILENCE_SECONDS) as response:
        changed = email.utils.parsedate_tz(response.headers.get("Last-Modified", ""))
        sys.stdout.buffer.write(b"%d\n" % (email.utils.mktime_tz(changed) if changed else 0))
        shutil.copyfileobj(response, sys.stdout.buffer, _PIECE_BYTES)
        if response.length:
            sys.exit(f"the server left out the last {response.length} bytes")


if __name__ == "__main__":
    try:
        download(**json.load(sys.stdin))
    except urllib.error.HTTPError as error:
        sys.exit(f"the server answered {error.code} {error.reason}")
    except (OSError, ValueError, http.client.HTTPException) as error:
        sys.exit(str(getattr(error, "reason", error)))
