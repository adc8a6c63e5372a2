"""A CA that signs the proxy's certificates. Its key never leaves this service."""

from dataclasses import dataclass
from pathlib import Path

from cryptography import x509

from sandmesh_common import certificates
from sandmesh_common.certificates import Signer, chain_pem, key_pem
from sandmesh_common.errors import StartupError
from sandmesh_common.files import write_atomically
from sandmesh_egress.proxy.limits import LEAF_LIFETIME, ROOT_LIFETIME


@dataclass(frozen=True, slots=True)
class Leaf:
    """A server certificate and its key."""

    # With any intermediates.
    certificate_pem: bytes
    key_pem: bytes


class CertificateAuthority:
    """Issues server certificates under a root or an intermediate."""

    def __init__(self, signer: Signer) -> None:
        self._signer = signer
        self.certificate_pem = chain_pem(signer.chain)

    @classmethod
    def create(cls, common_name: str) -> "CertificateAuthority":
        return cls(Signer.root(common_name, ROOT_LIFETIME, depth=0))

    @classmethod
    def load_or_create(cls, path: Path, common_name: str) -> "CertificateAuthority":
        """Loads the CA from `path`, or creates it there.

        Key and certificate share one file, so that a crash cannot leave only one of them.
        """
        if not path.exists():
            authority = cls.create(common_name)
            write_atomically(path, key_pem(authority._signer.key) + authority.certificate_pem)
            return authority
        pem = path.read_bytes()
        try:
            signer = Signer(certificates.parse_key(pem), certificates.parse_chain(pem))
            if signer.key.public_key() != signer.chain[0].public_key():
                raise ValueError("the key is not the certificate's")
        except ValueError:
            raise StartupError(
                f"{path} must hold a key and its CA certificate: restore it,"
                " or delete it to make a new CA, which running sandboxes will not trust"
            ) from None
        return cls(signer)

    def issue(self, *names: str) -> Leaf:
        key, hosts = certificates.new_key(), [x509.DNSName(name) for name in names]
        chain = self._signer.leaf(key.public_key(), hosts, LEAF_LIFETIME, certificates.SERVER)
        return Leaf(chain_pem(chain), key_pem(key))
