"""Loads a key and certificates from a folder, as Kubernetes mounts a TLS secret.

The folder is read again when it changes.
"""

import datetime
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, TypeVar

import structlog
from cryptography import x509
from prometheus_client import Gauge

from sandmesh._text import decode_saved
from sandmesh_common import certificates
from sandmesh_common.errors import StartupError

log = structlog.get_logger()

T = TypeVar("T")

CHAIN, KEY, ROOTS = "tls.crt", "tls.key", "ca.crt"
LOOK_SECONDS = 1.0
# Several times a bundle of every public root.
MAX_FILE_BYTES = 1 << 20

EXPIRY = Gauge(
    "sandmesh_certificate_expiry_time_seconds", "When a certificate in use expires.", ["use"]
)


@dataclass(frozen=True, eq=False)
class Material:
    """A private key, its certificate chain, and the roots to trust."""

    key: certificates.Key = field(repr=False)
    chain: Sequence[x509.Certificate]
    roots: Sequence[x509.Certificate]


class Identity(Protocol):
    """A source of TLS material that may be renewed."""

    @property
    def current(self) -> Material:
        """The same object until something has changed. Any thread may ask."""


def watch_expiry(use: str, identity: Identity) -> None:
    """Exports the earliest expiry in the identity's chain as a metric."""

    def expiry() -> float:
        chain = identity.current.chain
        return min((each.not_valid_after_utc.timestamp() for each in chain), default=0)

    EXPIRY.labels(use).set_function(expiry)


class TlsFolder:
    """An `Identity` that reloads its folder.

    Keeps the last content that was whole and passed `check`, which raises `ValueError`.
    """

    def __init__(
        self,
        path: Path | None,
        variable: str,
        check: Callable[[Material], None] = lambda material: None,
        *,
        with_roots: bool = True,
    ) -> None:
        if path is None:
            raise StartupError(
                f"{variable}: a fleet needs it; `sandmesh pki init` makes the folder"
            )
        self._path, self._variable, self._check = path, variable, check
        self._names = (CHAIN, KEY, ROOTS) if with_roots else (CHAIN, KEY)
        self._lock = threading.Lock()
        self._problem = ""
        try:
            self._files = self._read()
            self._material = self._accept(self._files)
        except ValueError as error:
            raise StartupError(f"{variable}: in {path}, {error}") from None
        self._check_time = time.monotonic()
        use = variable.removeprefix("SANDMESH_").removesuffix("_FOLDER").lower()
        # A scrape reloads too, so a service that nobody calls still reports its rotation.
        watch_expiry(use, self)

    @property
    def current(self) -> Material:
        with self._lock:
            if time.monotonic() - self._check_time >= LOOK_SECONDS:
                self._check_time = time.monotonic()
                self._reload()
            return self._material

    def _reload(self) -> None:
        try:
            files = self._read()
            if files != self._files:
                self._material, self._files = self._accept(files), files
                expiry = self._material.chain[0].not_valid_after_utc.isoformat()
                log.info("loaded new certificates", setting=self._variable, expiry=expiry)
            self._problem = ""
        except ValueError as error:
            if str(error) != self._problem:
                log.error("keeping the old certificates", setting=self._variable, cause=str(error))
            self._problem = str(error)

    def _read(self) -> dict[str, bytes]:
        return {name: _read_file(self._path / name) for name in self._names}

    def _accept(self, files: dict[str, bytes]) -> Material:
        material = parse_material(files)
        _check_dates(material.chain[0])
        self._check(material)
        return material


def read_material(folder: Path, *, with_roots: bool = True) -> Material:
    """Reads a TLS folder without checking its dates. Raises `ValueError`."""
    names = (CHAIN, KEY, ROOTS) if with_roots else (CHAIN, KEY)
    return parse_material({name: _read_file(folder / name) for name in names})


def parse_material(files: dict[str, bytes]) -> Material:
    """Parses a TLS folder's files, and checks that they match. Raises `ValueError`."""

    def parse(name: str, parser: Callable[[bytes], T]) -> T:
        try:
            lines = decode_saved(files[name]).splitlines()
            return parser("".join(f"{line.strip()}\n" for line in lines).encode())
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    chain, key = parse(CHAIN, certificates.parse_chain), parse(KEY, certificates.parse_key)
    roots = parse(ROOTS, certificates.parse_chain) if ROOTS in files else []
    if chain[0].public_key() != key.public_key():
        raise ValueError(f"{KEY} is not the key of {CHAIN}")
    if roots and not certificates.leads_to(chain, roots):
        raise ValueError(f"{CHAIN} was not issued under any certificate of {ROOTS}")
    return Material(key, chain, roots)


def read_extra_roots(path: Path | None) -> bytes:
    """The operator's roots for upstream servers, as clean PEM however the file was saved."""
    if path is None:
        return b""
    try:
        lines = decode_saved(path.read_bytes()).splitlines()
    except (OSError, ValueError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise StartupError(f"SANDMESH_EGRESS_EXTRA_CA: cannot read {path}: {cause}") from None
    try:
        pem = "\n".join(line.strip() for line in lines).encode()
        return certificates.chain_pem(x509.load_pem_x509_certificates(pem))
    except ValueError:
        raise StartupError(
            f"SANDMESH_EGRESS_EXTRA_CA: {path} must hold certificates in PEM form"
        ) from None


def _read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ValueError(f"{path.name} cannot be read: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path.name} is larger than {MAX_FILE_BYTES} bytes")
    return content


def _check_dates(certificate: x509.Certificate) -> None:
    now = datetime.datetime.now(datetime.UTC)
    if now > certificate.not_valid_after_utc:
        raise ValueError(f"{CHAIN} expired at {certificate.not_valid_after_utc}; renew it")
    if now < certificate.not_valid_before_utc:
        raise ValueError(f"{CHAIN} is not valid until {certificate.not_valid_before_utc}")
