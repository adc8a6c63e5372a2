"""Answers requests under `/console` with the built console's files."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_gateway.console.headers import security_headers
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.rpc.client_urls import Arrival, data_url

PREFIX = "/console"
BUILT = Path(__file__).with_name("static")

_ASSETS = f"{PREFIX}/assets/"
# One name in the folder, so no path leads out of it.
_ASSET_NAME = re.compile(r"[\w-][\w.-]{0,99}", re.ASCII)
_HTML = "text/html; charset=utf-8"
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
# An asset's name has a hash of its content.
_CACHE_FOR_EVER = ("cache-control", "public, max-age=31536000, immutable")
_DO_NOT_CACHE = ("cache-control", "no-store")
_NOT_BUILT = b"""<!doctype html>
<html lang="en">
<meta name="viewport" content="width=device-width">
<meta name="color-scheme" content="light dark">
<title>The console is not built</title>
<h1>The console is not built</h1>
<p>Sandmesh was installed without it, since building it needs Node.js. All else works.</p>
<ol>
<li>Install Node.js 18 or later, with npm. On Debian:
<code>sudo apt-get install --no-install-recommends nodejs npm</code>
<li>In your clone of Sandmesh, run <code>scripts/build-console</code>.
<li>If you installed Sandmesh with pip, install it again from that clone.
<li>Reload this page. Nothing needs a restart.
</ol>
"""


@dataclass(frozen=True)
class ConsolePages:
    """The console's files, which anyone may read: it has no authority until someone logs in."""

    settings: GatewaySettings
    folder: Path = BUILT

    async def handle(self, exchange: Exchange) -> Reply:
        """Returns an asset, or else the one page, which shows the view that its address names."""
        headers = security_headers(data_url(self.settings, Arrival.of(exchange.headers)))
        if exchange.path.startswith(_ASSETS):
            name = exchange.path.removeprefix(_ASSETS)
            media_type = _MEDIA_TYPES.get(Path(name).suffix)
            if media_type and _ASSET_NAME.fullmatch(name) and (content := await self._read(name)):
                return Reply(200, content, (*headers, _CACHE_FOR_EVER), media_type)
            raise ServiceError(Reason.NOT_FOUND, "the console has no such file; reload the page")
        page = await self._read("index.html")
        return Reply(200 if page else 503, page or _NOT_BUILT, (*headers, _DO_NOT_CACHE), _HTML)

    async def _read(self, name: str) -> bytes | None:
        try:
            return await asyncio.to_thread((self.folder / name).read_bytes)
        except FileNotFoundError:
            return None
