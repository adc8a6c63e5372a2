"""E2B's `/files` route: downloads and uploads, with a sandbox token or a signed URL."""

import base64
import mimetypes
import posixpath
import re
import time
from collections.abc import AsyncIterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote

from pydantic import Field

from sandmesh.v1.files_pb2 import FileInfo, ReadEvent, ReadFileRequest, ReadStart, WriteEvent
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.sandbox_tokens_pb2 import TokenSignature
from sandmesh_gateway.e2b import entries, limits, uploads
from sandmesh_gateway.e2b.bodies import Body
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.views import Json
from sandmesh_gateway.http import files
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply

_SIGNATURE = re.compile(r"v1_([A-Za-z0-9+/]{43})")
# Python's own table, so that every gateway gives the same answer.
_MEDIA_TYPES = mimetypes.MimeTypes().types_map[True]
_PLAIN_NAME = re.compile(r"[A-Za-z0-9._-]+")
_INERT = "sandbox; default-src 'self' data: 'unsafe-inline'"
_METADATA_HEADER = "x-metadata-"


class _NotModified(Exception):
    """The client's copy of a file is current."""


class Target(Body):
    """The query parameters of `/files`."""

    path: str = ""
    username: str = ""
    signature: str = ""
    expiration: str = Field("", alias="signature_expiration", pattern=r"^[0-9]{0,18}$")


def signature_of(target: Target, operation: str) -> TokenSignature:
    """Parses a URL's signature for the controller to verify, and refuses an expired one.

    It is the hash of `path:operation:user:token`, and then `:expiration` if there is one.
    """
    # A client that escapes nothing leaves `+`, which a query reads as a space.
    found = _SIGNATURE.fullmatch(target.signature.replace(" ", "+"))
    # With a colon in the user, one signed text could be read as another path and operation.
    if not found or ":" in target.username:
        raise ServiceError(Reason.UNAUTHENTICATED, "the signature is not valid")
    if target.expiration and int(target.expiration) < time.time():
        raise ServiceError(Reason.UNAUTHENTICATED, "signature is already expired")
    return TokenSignature(
        before=f"{target.path}:{operation}:{target.username}:".encode(),
        after=f":{target.expiration}".encode() if target.expiration else b"",
        sha256=base64.b64decode(f"{found[1]}="),
    )


def _on(target: Target, path: str) -> dict[str, Any]:
    """The fields that name a file. As on E2B, the call has root's permissions.

    But not for a signed URL without a path, whose holder could then replace any file at all.
    """
    privileged = bool(target.path or not target.signature)
    return {"path": entries.native_path(path), "user": target.username, "privileged": privileged}


async def download(access: SandboxAccess, exchange: Exchange, target: Target) -> Reply | None:
    """Sends a file, or the part that `Range` asks for."""
    request, whole = ReadFileRequest(**_on(target, target.path)), False
    ranged = files.apply_headers(request, exchange.headers)

    async def forward(event: ReadEvent) -> None:
        nonlocal whole
        match event.WhichOneof("event"):
            case "start" if _is_cached(event.start, exchange.headers):
                raise _NotModified
            case "start" if ranged and not event.start.size:
                raise files.empty_range()
            case "start":
                await exchange.begin(206 if ranged else 200, _headers(event.start, ranged=ranged))
            case "body":
                await exchange.write(event.body.data)
            case "end":
                whole = True

    fields = {field.name: value for field, value in request.ListFields()}
    try:
        await (await access.session()).stream("ReadFile", forward, **fields)
    except _NotModified:
        await exchange.begin(304, [])
        return None
    except ServiceError as error:
        if error.reason is not Reason.OUT_OF_RANGE or exchange.response.prepared:
            raise
        return json_reply(416, {"code": 416, "message": error.message})
    if not whole:
        raise ServiceError(Reason.UNAVAILABLE, "the download was cut; try again")
    return None


def _is_cached(start: ReadStart, headers: Mapping[str, str]) -> bool:
    if not start.HasField("size"):
        return False
    if "if-none-match" in headers:
        return f'"{start.file.etag}"' in headers["if-none-match"]
    try:
        since = parsedate_to_datetime(headers.get("if-modified-since", "")).timestamp()
    except (ValueError, OverflowError):
        return False
    return start.file.modify_time.seconds <= since


def _headers(start: ReadStart, *, ranged: bool) -> list[tuple[str, str]]:
    name = start.file.name
    media_type = _MEDIA_TYPES.get(posixpath.splitext(name)[1].lower(), "application/octet-stream")
    charset = "; charset=utf-8" if media_type.startswith("text/") else ""
    plain = _PLAIN_NAME.fullmatch(name)
    named = f"filename={name}" if plain else f"filename*=utf-8''{quote(name, safe='')}"
    headers = files.download_headers(start, media_type + charset, ranged=ranged)
    headers.append(("content-disposition", f"inline; {named}"))
    # The guest wrote these bytes, so as a page they get no script, form or origin.
    # A browser's PDF viewer would not open under that, and isolates its document itself.
    if media_type != "application/pdf":
        headers.append(("content-security-policy", _INERT))
    return headers


async def upload(access: SandboxAccess, exchange: Exchange, target: Target) -> Reply:
    """Writes a raw body to one file, or a multipart body to several."""
    metadata, chunks = _metadata_of(exchange.headers), exchange.chunks()
    match exchange.headers.get("content-encoding", "identity").strip().lower():
        case "gzip":
            chunks = uploads.gunzip(chunks)
        case other if other != "identity":
            raise unsupported("this content encoding", "send gzip, or none")
    if exchange.media_type != "multipart/form-data":
        return json_reply(200, [await _write(access, target, target.path, metadata, chunks)])
    form = uploads.Form(exchange.headers["content-type"], chunks)
    written: list[Json] = []
    while (name := await form.next_name()) is not None:
        if written and target.path:
            raise invalid("an upload with `path` holds one file; the first has been written")
        if len(written) == limits.MAX_UPLOADED_FILES:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"an upload holds at most {len(written)} files; those have been written",
            )
        written.append(await _write(access, target, target.path or name, metadata, form.content()))
    if not written:
        raise invalid("the upload has no field named `file`")
    return json_reply(200, written)


def _metadata_of(headers: Mapping[str, str]) -> dict[str, str]:
    """The worker bounds its size."""
    metadata = {
        key: value
        for name, value in headers.items()
        if name.startswith(_METADATA_HEADER) and (key := name.removeprefix(_METADATA_HEADER))
    }
    for key, value in metadata.items():
        if not (value.isascii() and value.isprintable()):
            raise invalid(f"invalid metadata: the value of {key[:80]!r} must be printable ASCII")
    return metadata


async def _write(
    access: SandboxAccess,
    target: Target,
    path: str,
    metadata: dict[str, str],
    content: AsyncIterator[bytes],
) -> Json:
    written = FileInfo()

    async def on_event(event: WriteEvent) -> None:
        if event.HasField("result"):
            written.CopyFrom(event.result.file)

    attributes = {entries.METADATA_PREFIX + key: value for key, value in metadata.items()}
    await (await access.session()).write_file(
        content, on_event, **_on(target, path), parents=True, attributes=attributes
    )
    if not written.path:
        raise ServiceError(Reason.UNAVAILABLE, "the upload was cut; try again")
    # Without an etag, a command removed the file before it could be described.
    if metadata and written.etag and not written.attributes:
        raise unsupported(
            "metadata in a sandbox whose agent is older than 0.7.0",
            "the file was written without it; restart the sandbox",
        )
    entry: Json = {"name": written.name, "path": written.path, "type": "file"}
    return entry | {"metadata": metadata} if metadata else entry
