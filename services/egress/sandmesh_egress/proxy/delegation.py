"""Chooses the CA that signs the proxy's certificates: the machine's own, or an intermediate."""

import contextlib
import datetime
from collections.abc import Callable
from pathlib import Path

import structlog

from sandmesh_common import certificates
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import write_atomically
from sandmesh_common.tls_folder import EXPIRY
from sandmesh_egress.proxy.ca import CertificateAuthority, Leaf

log = structlog.get_logger()

# Between the intermediate with its key, and the roots. A reader of PEM passes over it.
_DIVIDER = b"Roots, in format 1:\n"


class Issuer:
    """Issues certificates from the fleet's intermediate if there is one, else from the own CA.

    The intermediate's key is made here and stays here. The worker has it certified.
    """

    def __init__(self, own: CertificateAuthority, path: Path) -> None:
        self._authority = own
        self._path = path
        self._prepare_key()
        self.trust_root = own.certificate_pem
        self.delegated = False
        self.on_change: Callable[[], None] = lambda: None
        # If no intermediate is saved, the worker fetches another.
        with contextlib.suppress(OSError, ValueError):
            held, _, roots_pem = path.read_bytes().partition(_DIVIDER)
            self._install(certificates.parse_key(held), held, roots_pem)

    def issue(self, name: str) -> Leaf:
        return self._authority.issue(name)

    def accept(self, chain_pem: bytes, roots_pem: bytes) -> None:
        """Installs and saves the intermediate that was issued for `signing_request`."""
        key = self._next_key
        try:
            self._install(key, chain_pem, roots_pem)
        except ValueError as error:
            raise ServiceError(Reason.INVALID_FIELD, f"the intermediate {error}") from None
        self._prepare_key()
        self.on_change()
        try:
            content = certificates.key_pem(key) + chain_pem + _DIVIDER + roots_pem
            write_atomically(self._path, content, durable=False)
        except OSError as error:
            log.warning("cannot keep the intermediate for a restart", error=str(error))

    def _prepare_key(self) -> None:
        self._next_key = certificates.new_key()
        self.signing_request = certificates.signing_request(self._next_key)

    def _install(self, key: certificates.Key, chain_pem: bytes, roots_pem: bytes) -> None:
        chain = certificates.parse_chain(chain_pem)
        if chain[0].public_key() != key.public_key():
            raise ValueError("is for another key")
        if not certificates.leads_to(chain, certificates.parse_chain(roots_pem)):
            raise ValueError("is under none of its roots")
        if chain[0].not_valid_after_utc < datetime.datetime.now(datetime.UTC):
            raise ValueError("has expired")
        self._authority = CertificateAuthority(certificates.Signer(key, chain))
        self.trust_root = roots_pem
        self.delegated = True
        EXPIRY.labels("egress").set(chain[0].not_valid_after_utc.timestamp())
