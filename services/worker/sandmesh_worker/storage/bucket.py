"""Objects under one prefix of an S3 bucket.

Every method blocks. It raises `FileNotFoundError` for a missing object, and `STORE_UNAVAILABLE` for
anything else that the service or the network does.
"""

import errno
import os
import ssl
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import structlog
import urllib3.exceptions
from botocore.exceptions import BotoCoreError, ClientError, SSLError
from prometheus_client import Counter

from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.settings.store import StoreSettings
from sandmesh_worker.storage.encryption import Reader, Writer

if TYPE_CHECKING:
    import botocore.session

log = structlog.get_logger()

# A suspend keeps its guest paused for as long as these allow a dead store to stay silent.
CONNECT_SECONDS = 3.0
SILENCE_SECONDS = 15.0
ATTEMPTS = 2
RETRY_AFTER_SECONDS = 5.0
# Each upload holds one piece in memory. S3 takes 10,000, so they grow with every thousand.
PIECE_BYTES = 16 << 20
PAGE_KEYS = 1000
_CONNECTIONS = 32

_FAILURES = Counter("sandmesh_store_failures", "Requests to the object store that failed.")
_BYTES = Counter("sandmesh_store_bytes", "Bytes to and from the object store.", ["direction"])

_SETTING_AT_FAULT = {
    "NoSuchBucket": "store_url",
    "InvalidAccessKeyId": "store_access_key",
    "AccessDenied": "store_access_key",
    "SignatureDoesNotMatch": "store_secret_key",
    "AuthorizationHeaderMalformed": "store_region",
    "PermanentRedirect": "store_region",
    "SSLError": "store_ca",
}


@dataclass(frozen=True)
class Page:
    """One page of a listing."""

    # When each was written.
    keys: dict[str, float]
    folders: list[str]
    next_token: str


@dataclass(frozen=True)
class Bucket:
    """An S3 client that is bound to one bucket and key prefix."""

    client: Any
    name: str
    # Empty, or ends with a slash.
    prefix: str

    def below(self, folder: str) -> "Bucket":
        return Bucket(self.client, self.name, f"{self.prefix}{folder}/")

    def touch(self, key: str) -> None:
        self.call("put_object", key, Body=b"")

    @contextmanager
    def create(self, key: str) -> Iterator[Writer]:
        """Yields a writer for a new object, which exists, durably, only after a clean exit."""
        upload = _Upload(self, key)
        try:
            yield upload
            upload.complete()
        except Exception as error:
            # A store that has just failed is not waited for again. A sweep finds what is left.
            if upload.id and not isinstance(error, ServiceError):
                with suppress(ServiceError):
                    self.abort(key, upload.id)
            raise

    @contextmanager
    def open(self, key: str) -> Iterator[Reader]:
        with closing(self.call("get_object", key)["Body"]) as body:
            yield _Download(body)

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError):
            self.call("delete_object", key)

    def page(self, prefix: str, token: str = "", *, by_folder: bool = False) -> Page:
        options = {"ContinuationToken": token, "Delimiter": "/" if by_folder else ""}
        with _explained():
            answer = self.client.list_objects_v2(
                Bucket=self.name,
                Prefix=self.prefix + prefix,
                MaxKeys=PAGE_KEYS,
                **{name: value for name, value in options.items() if value},
            )
        skip = len(self.prefix)
        return Page(
            {o["Key"][skip:]: o["LastModified"].timestamp() for o in answer.get("Contents", ())},
            [each["Prefix"][skip:] for each in answer.get("CommonPrefixes", ())],
            answer["NextContinuationToken"] if answer.get("IsTruncated") else "",
        )

    def keys(self, prefix: str) -> dict[str, float]:
        page = self.page(prefix)
        found = dict(page.keys)
        while page.next_token:
            page = self.page(prefix, page.next_token)
            found |= page.keys
        return found

    def unfinished(self) -> list[tuple[str, str]]:
        """The key and id of each upload that has begun and not ended."""
        with _explained():
            pages = self.client.get_paginator("list_multipart_uploads").paginate(
                Bucket=self.name, Prefix=self.prefix
            )
            return [
                (each["Key"].removeprefix(self.prefix), each["UploadId"])
                for page in pages
                for each in page.get("Uploads", ())
            ]

    def abort(self, key: str, upload_id: str) -> None:
        with _explained():
            try:
                self.client.abort_multipart_upload(
                    Bucket=self.name, Key=self.prefix + key, UploadId=upload_id
                )
            except ClientError as error:
                if _code_of(error) != "NoSuchUpload":
                    raise

    def call(self, operation: str, key: str, **options: object) -> Any:
        with _explained():
            return getattr(self.client, operation)(
                Bucket=self.name, Key=self.prefix + key, **options
            )

    def check(self) -> None:
        """Raises `StartupError` if the service refuses the settings, but not if it is down."""
        try:
            self.page("check")
        except ServiceError as error:
            code = _code_of(error.__cause__)
            if setting := _SETTING_AT_FAULT.get(code):
                raise _bad(setting, f"cannot list the bucket {self.name} ({code})") from None


class _Upload:
    """Writes one object, as a multipart upload if it is large."""

    def __init__(self, bucket: Bucket, key: str) -> None:
        self.id = ""
        self._bucket = bucket
        self._key = key
        self._pending = bytearray()
        self._sent: list[dict[str, object]] = []

    def write(self, data: bytes) -> int:
        _BYTES.labels("up").inc(len(data))
        self._pending += data
        if len(self._pending) >= (size := PIECE_BYTES * (1 + len(self._sent) // 1000)):
            self._send(size)
        return len(data)

    def complete(self) -> None:
        if not self.id:
            self._bucket.call("put_object", self._key, Body=bytes(self._pending))
            return
        if self._pending:
            self._send(len(self._pending))
        pieces = {"Parts": self._sent}
        self._bucket.call(
            "complete_multipart_upload", self._key, UploadId=self.id, MultipartUpload=pieces
        )

    def _send(self, size: int) -> None:
        self.id = self.id or self._bucket.call("create_multipart_upload", self._key)["UploadId"]
        number, piece = len(self._sent) + 1, bytes(memoryview(self._pending)[:size])
        del self._pending[:size]
        answer = self._bucket.call(
            "upload_part", self._key, UploadId=self.id, PartNumber=number, Body=piece
        )
        self._sent.append({"PartNumber": number, "ETag": answer["ETag"]})


class _Download:
    """Reads one object, with its bytes counted and its errors translated."""

    def __init__(self, body: Reader) -> None:
        self._body = body

    def read(self, size: int) -> bytes:
        with _explained():
            data = self._body.read(size)
        _BYTES.labels("down").inc(len(data))
        return data


def connect(settings: StoreSettings) -> Bucket:
    """Makes the client that the settings describe, without calling the service."""
    # Slow to import, and a worker with a folder has no use for it.
    from botocore.config import Config

    secret = settings.store_secret_key.get_secret_value() if settings.store_secret_key else ""
    keys = {"store_access_key": settings.store_access_key, "store_secret_key": secret}
    for setting, value in keys.items():
        if value and settings.store_ambient_credentials:
            raise _bad(setting, "cannot be given together with store_ambient_credentials")
        if not value and not settings.store_ambient_credentials:
            raise _bad(setting, "is needed with store_url, unless store_ambient_credentials is set")
    if settings.store_ca:
        try:
            ssl.create_default_context(cafile=settings.store_ca)
        except OSError as error:
            cause = "it has no certificate" if isinstance(error, ssl.SSLError) else error.strerror
            raise _bad("store_ca", f"cannot use {settings.store_ca}: {cause}") from None
    options: dict[str, Any] = {
        "connect_timeout": CONNECT_SECONDS,
        "read_timeout": SILENCE_SECONDS,
        "retries": {"mode": "standard", "total_max_attempts": ATTEMPTS},
        "max_pool_connections": _CONNECTIONS,
        "s3": {"addressing_style": "path" if settings.store_endpoint else "auto"},
        # The mode `auto`, which a variable could choose, asks the metadata address.
        "defaults_mode": "legacy",
        "ignore_configured_endpoint_urls": True,
        # Not every service knows Amazon's newer checksums, and each object authenticates itself.
        "request_checksum_calculation": "when_required",
        "response_checksum_validation": "when_required",
    }
    try:
        client = _session(ambient=settings.store_ambient_credentials).create_client(
            "s3",
            region_name=settings.store_region,
            endpoint_url=settings.store_endpoint or None,
            verify=str(settings.store_ca) if settings.store_ca else True,
            aws_access_key_id=settings.store_access_key or None,
            aws_secret_access_key=secret or None,
            config=Config(**options),
        )
    except (BotoCoreError, ValueError) as error:
        raise StartupError(f"the settings that begin with store_ cannot be used: {error}") from None
    name, _, prefix = settings.store_url.removeprefix("s3://").partition("/")
    return Bucket(client, name, f"{prefix}/" if prefix else "")


def _session(*, ambient: bool) -> "botocore.session.Session":
    import botocore.session

    if ambient:
        return botocore.session.Session()
    no_file = (None, None, os.devnull, None)
    return botocore.session.Session(
        {"profile": (None, None, None, None), "config_file": no_file, "credentials_file": no_file}
    )


def _bad(setting: str, problem: str) -> StartupError:
    return StartupError(f"SANDMESH_{setting.upper()}: {problem}")


def _code_of(error: BaseException | None) -> str:
    if isinstance(error, ClientError):
        return str(error.response.get("Error", {}).get("Code", ""))[:64]
    # A connection that is cut during the handshake says nothing of the certificate.
    if isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" not in str(error):
        return "ConnectionError"
    return type(error).__name__


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (BotoCoreError, ClientError, urllib3.exceptions.HTTPError) as error:
        # Only the code: the service's own words may quote the request and its signature.
        code = _code_of(error)
        if code == "NoSuchKey":
            raise FileNotFoundError(errno.ENOENT, "there is no such object") from None
        _FAILURES.inc()
        log.warning("the object store failed", cause=code)
        raise ServiceError(
            Reason.STORE_UNAVAILABLE,
            f"the object store is unavailable ({code}); try again",
            retry_after=RETRY_AFTER_SECONDS,
        ) from error
