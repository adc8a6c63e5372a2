"""Takes the tar of each `COPY` as a native upload, whose key is the client's hash of its files.

The client sends it with no API key, to a signed URL. That URL names the hash and the upload that
had it until then, so it is spent once any other has taken its place. One is given even for files
that are here, since the request does not tell whether the client has `force_upload`.
"""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from urllib.parse import urlencode

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import upload_tokens_pb2 as pb
from sandmesh_common.internal.v1.upload_tokens_pb2_grpc import UploadTokenServiceStub
from sandmesh_common.rpc import Service
from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_gateway.e2b import endpoints, limits
from sandmesh_gateway.e2b.bodies import Body, parse_query
from sandmesh_gateway.e2b.credentials import Account, Credentials
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.native import ClientRequest, NativeClient
from sandmesh_gateway.e2b.templates.dockerfile import FILES_HASH
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply
from sandmesh_gateway.limits import REQUEST_SECONDS
from sandmesh_gateway.rpc.client_urls import Arrival, data_url


class _Signed(Body):
    """The query of an upload's URL."""

    hash: str
    replaces: str = ""
    token: str = ""

    @property
    def subject(self) -> str:
        return repr((self.hash, self.replaces))


async def link(account: Account, exchange: Exchange, files_hash: str) -> Reply:
    """Says whether the files are here, and where to send them, since the client may anyway."""
    if not FILES_HASH.fullmatch(files_hash):
        raise invalid("the hash of a step's files must be 64 hex digits")
    signed = _Signed(hash=files_hash, replaces=await _current_id(account.native, files_hash))
    proxy = account.native.incoming.proxy
    issued = await proxy.backends.call_service(
        Service.CONTROLLER,
        lambda channel: UploadTokenServiceStub(channel).IssueUploadToken(
            pb.IssueUploadTokenRequest(subject=signed.subject),
            metadata=[account.caller.metadata],
            timeout=REQUEST_SECONDS,
        ),
    )
    signed.token = issued.token
    url = _upload_url(account.credentials.settings, exchange.headers)
    url += f"?{urlencode(signed.model_dump())}"
    return json_reply(201, {"present": bool(signed.replaces), "url": url})


def _upload_url(settings: GatewaySettings, headers: Mapping[str, str]) -> str:
    """It is on the data listener, since the management listener gives a request only seconds."""
    site, host = settings.e2b_site, headers.get("host", "")
    if site and re.fullmatch(site.api_pattern, host):
        return f"https://{host}{endpoints.BUILD_FILES_PATH.removeprefix(endpoints.PREFIX)}"
    if base := data_url(settings, Arrival.of(headers)):
        return base + endpoints.BUILD_FILES_PATH
    message = "this client cannot reach the data plane; set SANDMESH_PUBLIC_DATA_URL"
    raise ServiceError(Reason.WRONG_STATE, message)


async def receive(credentials: Credentials, incoming: ClientRequest, exchange: Exchange) -> Reply:
    signed = parse_query(_Signed, exchange.query)
    native = await _as_signer(credentials, incoming, signed)
    length = exchange.headers.get("content-length", "")
    if not length.isdecimal() or not 0 < int(length) < 2**63:
        raise invalid("an upload needs a Content-Length, and must not be empty")
    if await _current_id(native, signed.hash) != signed.replaces:
        # The URL is spent, perhaps by another build. A client fails unless it is read out.
        async for _ in exchange.chunks():
            pass
        return Reply(200)
    await _store(native, signed.hash, int(length), exchange.chunks())
    return Reply(200)


async def _store(
    native: NativeClient, files_hash: str, size_bytes: int, chunks: AsyncIterator[bytes]
) -> None:
    upload, offset, piece = None, 0, bytearray()
    try:
        async for chunk in chunks:
            piece += chunk
            while len(piece) >= limits.UPLOAD_PIECE_BYTES or (
                piece and offset + len(piece) == size_bytes
            ):
                # Not before the first piece is here, since a new upload may evict another.
                upload = upload or await native.call(
                    "CreateUpload", size_bytes=size_bytes, key=files_hash
                )
                data = bytes(piece[: limits.UPLOAD_PIECE_BYTES])
                await native.call("WriteUpload", upload_id=upload.id, offset=offset, data=data)
                offset += len(data)
                del piece[: len(data)]
    except ServiceError:
        # One that is left, as when the client hangs up, is never found and soon collected.
        if upload:
            with contextlib.suppress(ServiceError):
                await native.call("DeleteUpload", upload_id=upload.id)
        raise


async def _current_id(native: NativeClient, files_hash: str) -> str:
    try:
        return str((await native.call("FindUpload", key=files_hash)).id)
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            raise
        return ""


async def _as_signer(
    credentials: Credentials, incoming: ClientRequest, signed: _Signed
) -> NativeClient:
    """A client that acts as the key that asked for the URL, or an error if it is not valid."""
    proxy, source = incoming.proxy, f"upload tokens/{incoming.address}"
    request = pb.RedeemUploadTokenRequest(subject=signed.subject, token=signed.token)

    async def redeem() -> str:
        credentials.count_attempt(source)
        try:
            redeemed = await proxy.backends.call_service(
                Service.CONTROLLER,
                lambda channel: UploadTokenServiceStub(channel).RedeemUploadToken(
                    request, timeout=REQUEST_SECONDS
                ),
            )
        except ServiceError as error:
            await proxy.admission.refuse(error, source)
        return str(redeemed.access_token.access_token)

    # Cached for this request only, so that each checks the URL's expiry.
    name = ("upload", secrets.token_hex())

    async def token() -> str:
        return (await credentials.token(name, redeem))[0]

    await token()
    return NativeClient(incoming, token)
