"""Asks a registry for an image's digest with HEAD, which Docker Hub does not count as a pull.

skopeo can only GET a manifest. Whatever goes wrong here is left for it to meet and explain.
"""

import asyncio
import json
import re
import ssl
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

import h11

from sandmesh_common.dockerfile.references import DIGEST, DOCKER_HUB, Reference
from sandmesh_worker.templates import limits
from sandmesh_worker.templates.registry_proxy import RegistryProxy

_HUB_HOST = "registry-1.docker.io"
# As skopeo's, since a registry may answer with another manifest for other types.
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json, application/vnd.oci.image.index.v1+json, "
    "application/vnd.docker.distribution.manifest.v2+json, "
    "application/vnd.docker.distribution.manifest.list.v2+json"
)
_PARAMETER = re.compile(r'\b(realm|service)="([^"]*)"')
_PIECE_BYTES = 1 << 14


@dataclass(frozen=True)
class _Response:
    status: int
    headers: dict[str, str]
    body: bytes


@dataclass(frozen=True)
class ManifestHead:
    """One image's manifest, reached under the same rules as its pull."""

    proxy: RegistryProxy
    reference: Reference
    plain: bool
    # The registry's login, as Basic authentication encodes it. Empty for none.
    login: str
    extra_roots: bytes

    async def digest(self) -> str | None:
        """The digest that the registry claims, or `None` if it gives none."""
        try:
            async with asyncio.timeout(limits.HEAD_SECONDS):
                response = await self._head()
        except (OSError, ValueError, h11.ProtocolError, RecursionError):
            return None
        finally:
            self.proxy.problem = ""
        digest, version = response.headers.get("docker-content-digest", ""), self.reference.version
        agrees = version == digest or not DIGEST.fullmatch(version)
        return digest if response.status == 200 and DIGEST.fullmatch(digest) and agrees else None

    async def _head(self) -> _Response:
        image = self.reference
        host = _HUB_HOST if image.registry == DOCKER_HUB else image.registry
        scheme = "http" if self.plain else "https"
        url = f"{scheme}://{host}/v2/{image.repository}/manifests/{image.version}"
        headers = {"Accept": _MANIFEST_TYPES}
        response = await self._send("HEAD", url, headers)
        if response.status != 401:
            return response
        authorization = await self._answer(response.headers.get("www-authenticate", ""))
        return await self._send("HEAD", url, headers | authorization)

    async def _answer(self, challenge: str) -> dict[str, str]:
        """The header that meets a challenge: the login itself, or a token that it was given."""
        basic = {"Authorization": f"Basic {self.login}"} if self.login else {}
        if not challenge.lower().startswith("bearer "):
            return basic
        query = dict(_PARAMETER.findall(challenge))
        realm = query.pop("realm", "")
        query["scope"] = f"repository:{self.reference.repository}:pull"
        url = f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}"
        match json.loads((await self._send("GET", url, basic)).body):
            case {"token": str(token)} | {"access_token": str(token)}:
                return {"Authorization": f"Bearer {token}"}
        raise ValueError("the registry gave no token")

    async def _send(self, method: str, url: str, headers: Mapping[str, str]) -> _Response:
        """Makes one request, and follows no redirect, so a login goes nowhere else."""
        parts = urlsplit(url)
        secure = parts.scheme == "https"
        if not parts.hostname or not (secure or (self.plain and parts.scheme == "http")):
            raise ValueError("the registry named a URL without TLS")
        client = h11.Connection(h11.CLIENT)
        target = f"{parts.path or '/'}?{parts.query}".removesuffix("?")
        fields = {"Host": parts.netloc, "User-Agent": "sandmesh", "Connection": "close", **headers}
        request = client.send(h11.Request(method=method, target=target, headers=[*fields.items()]))
        reader, writer = await self.proxy.dial((parts.hostname, parts.port or (80, 443)[secure]))
        try:
            if secure:
                context = await asyncio.to_thread(self._tls_context)
                await writer.start_tls(context, server_hostname=parts.hostname)
            writer.write(request)
            return await _read_response(client, reader)
        finally:
            with suppress(OSError):
                writer.transport.abort()

    def _tls_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # Python 3.13 refuses many a private CA that skopeo takes.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.extra_roots:
            context.load_verify_locations(cadata=self.extra_roots.decode())
        return context


async def _read_response(client: h11.Connection, reader: asyncio.StreamReader) -> _Response:
    status, headers, body, received = 0, {}, bytearray(), 0
    while not isinstance(event := client.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            data = await reader.read(_PIECE_BYTES)
            if (received := received + len(data)) > limits.MAX_HEAD_RESPONSE_BYTES:
                raise ValueError("the response is too long")
            client.receive_data(data)
        elif isinstance(event, h11.Response):
            status = event.status_code
            headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
        elif isinstance(event, h11.Data):
            body += event.data
        elif not isinstance(event, h11.InformationalResponse):
            raise ValueError("the response was cut short")
    return _Response(status, headers, bytes(body))
