"""E2B's `/files` route: downloads and uploads, with a sandbox token or a signed URL."""

import base64
import re
import time
from collections.abc import AsyncIterator

from pydantic import Field

from sandmesh.v1.files_pb2 import ReadEvent, WriteEvent
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.sandbox_tokens_pb2 import TokenSignature
from sandmesh_gateway.e2b import limits, uploads
from sandmesh_gateway.e2b.bodies import Body
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.views import Json
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply

_SIGNATURE = re.compile(r"v1_([A-Za-z0-9+/]{43})")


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
        raise ServiceError(Reason.UNAUTHENTICATED, "the signature has expired")
    return TokenSignature(
        before=f"{target.path}:{operation}:{target.username}:".encode(),
        after=f":{target.expiration}".encode() if target.expiration else b"",
        sha256=base64.b64decode(f"{found[1]}="),
    )


async def download(access: SandboxAccess, exchange: Exchange, target: Target) -> None:
    whole = False

    async def forward(event: ReadEvent) -> None:
        nonlocal whole
        match event.WhichOneof("event"):
            case "start":
                # The guest wrote these bytes, so a browser must not show them as a page.
                headers = [
                    ("content-type", "application/octet-stream"),
                    ("x-content-type-options", "nosniff"),
                ]
                if event.start.HasField("size"):
                    headers.append(("content-length", str(event.start.size)))
                await exchange.begin(200, headers)
            case "body":
                await exchange.write(event.body.data)
            case "end":
                whole = True

    await (await access.session()).stream(
        "ReadFile", forward, path=target.path, user=target.username
    )
    if not whole:
        raise ServiceError(Reason.UNAVAILABLE, "the download was cut; try again")


async def upload(access: SandboxAccess, exchange: Exchange, target: Target) -> Reply:
    """Writes a raw body to one file, or a multipart body to several."""
    if any(name.startswith("x-metadata-") for name in exchange.headers):
        raise unsupported("metadata on files")
    chunks = exchange.chunks()
    match exchange.headers.get("content-encoding", "identity").strip().lower():
        case "gzip":
            chunks = uploads.gunzip(chunks)
        case other if other != "identity":
            raise unsupported("this content encoding", "send gzip, or none")
    if exchange.media_type != "multipart/form-data":
        return json_reply(200, [await _write(access, target, target.path, chunks)])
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
        written.append(await _write(access, target, target.path or name, form.content()))
    if not written:
        raise invalid("the upload has no file")
    return json_reply(200, written)


async def _write(
    access: SandboxAccess, target: Target, path: str, content: AsyncIterator[bytes]
) -> Json:
    written: Json = {}

    async def on_event(event: WriteEvent) -> None:
        if event.HasField("result"):
            written.update(name=event.result.file.name, path=event.result.file.path, type="file")

    files = await access.session()
    await files.write_file(content, on_event, path=path, user=target.username, parents=True)
    if not written:
        raise ServiceError(Reason.UNAVAILABLE, "the upload was cut; try again")
    return written
