"""Makes X.509 certificates, with the extensions that strict checking demands."""

import datetime
import ipaddress
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

E = TypeVar("E", bound=x509.ExtensionType)
Key = ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey
PublicKey = ec.EllipticCurvePublicKey | rsa.RSAPublicKey

SERVER = (ExtendedKeyUsageOID.SERVER_AUTH,)
SERVER_AND_CLIENT = (*SERVER, ExtendedKeyUsageOID.CLIENT_AUTH)
# A guest's clock, or another machine's, may be behind ours.
CLOCK_SKEW = datetime.timedelta(days=1)
_MAX_COMMON_NAME_CHARACTERS = 64
_PEM = serialization.Encoding.PEM


def new_key() -> ec.EllipticCurvePrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def key_pem(key: Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def chain_pem(certificates: Iterable[x509.Certificate]) -> bytes:
    return b"".join(certificate.public_bytes(_PEM) for certificate in certificates)


def parse_key(pem: bytes) -> Key:
    try:
        key = serialization.load_pem_private_key(pem, password=None)
    except (TypeError, ValueError, UnsupportedAlgorithm):
        raise ValueError("is not a whole private key in PEM form, without a password") from None
    if not isinstance(key, Key):
        raise ValueError("is neither an RSA nor an ECDSA key")
    return key


def parse_chain(pem: bytes) -> list[x509.Certificate]:
    try:
        chain = x509.load_pem_x509_certificates(pem)
    except ValueError:
        chain = []
    # The parser passes over a last block that has no end.
    if not chain or len(chain) != pem.count(b"-----BEGIN CERT"):
        raise ValueError("does not hold whole certificates in PEM form")
    return chain


def signing_request(key: Key) -> bytes:
    """Makes a certificate signing request (CSR).

    It has no subject, since its signer chooses the name. It only proves who has the key.
    """
    request = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
    return request.sign(key, hashes.SHA256()).public_bytes(_PEM)


def requested_key(pem: bytes) -> ec.EllipticCurvePublicKey:
    """Verifies a CSR, and returns its public key. Raises `ValueError`."""
    try:
        request = x509.load_pem_x509_csr(pem)
        key = request.public_key()
        proved = request.is_signature_valid
        if proved and isinstance(key, ec.EllipticCurvePublicKey) and key.curve.name == "secp256r1":
            return key
    except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
        pass
    raise ValueError("must be a certificate request in PEM form, signed by its own P-256 key")


def is_issued_by(certificate: x509.Certificate, issuer: x509.Certificate) -> bool:
    try:
        certificate.verify_directly_issued_by(issuer)
    except (ValueError, TypeError, InvalidSignature, UnsupportedAlgorithm):
        return False
    return True


def leads_to(chain: Sequence[x509.Certificate], roots: Sequence[x509.Certificate]) -> bool:
    """Whether the chain's signatures lead to one of the roots.

    This only finds files that do not belong together. Peers are verified by TLS.
    """
    for certificate, issuer in zip(chain, [*chain[1:], None], strict=True):
        if any(is_issued_by(certificate, root) for root in roots):
            return True
        if issuer is None or not is_issued_by(certificate, issuer):
            break
    return False


def dns_names(certificate: x509.Certificate) -> list[str]:
    names = extension(certificate, x509.SubjectAlternativeName)
    return names.get_values_for_type(x509.DNSName) if names else []


def extension(certificate: x509.Certificate, kind: type[E]) -> E | None:
    try:
        return certificate.extensions.get_extension_for_class(kind).value
    except x509.ExtensionNotFound:
        return None


def only_hosts_in(domain: str) -> x509.NameConstraints:
    """The constraint that allows names in `domain`, and no address."""
    addresses = [x509.IPAddress(ipaddress.ip_network(each)) for each in ("0.0.0.0/0", "::/0")]
    return x509.NameConstraints([x509.DNSName(domain)], addresses)


@dataclass(frozen=True)
class Signer:
    """A CA's key, with its certificate and those above it."""

    key: Key
    chain: Sequence[x509.Certificate]

    @classmethod
    def root(
        cls, name: str, lifetime: datetime.timedelta, depth: int | None = None, domain: str = ""
    ) -> "Signer":
        """Makes a self-signed CA. `depth` limits the CAs below it, and `domain` its names."""
        key = new_key()
        builder = _as_authority(_start(name, key.public_key(), lifetime), depth)
        if domain:
            builder = builder.add_extension(only_hosts_in(domain), critical=True)
        return cls(key, [builder.issuer_name(_subject(name)).sign(key, hashes.SHA256())])

    def leaf(
        self,
        key: PublicKey,
        names: Sequence[x509.DNSName | x509.IPAddress],
        lifetime: datetime.timedelta,
        usages: Sequence[x509.ObjectIdentifier],
    ) -> list[x509.Certificate]:
        """Issues an end-entity certificate, and returns its chain."""
        return self._sign(
            _start(str(names[0].value), key, lifetime)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
        )

    def intermediate(
        self,
        key: PublicKey,
        name: str,
        lifetime: datetime.timedelta,
        *,
        depth: int | None = 0,
        only_under: str = "",
        usages: Sequence[x509.ObjectIdentifier] = (),
    ) -> list[x509.Certificate]:
        """Issues a CA certificate, only for names in `only_under` if set. Returns its chain."""
        builder = _as_authority(_start(name, key, lifetime), depth)
        if only_under:
            constraints = x509.NameConstraints([x509.DNSName(only_under)], None)
            builder = builder.add_extension(constraints, critical=True)
        if usages:
            builder = builder.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        return self._sign(builder)

    def _sign(self, builder: x509.CertificateBuilder) -> list[x509.Certificate]:
        """The new certificate, and all that lie between it and a root."""
        own = self.chain[0]
        own_id = extension(own, x509.SubjectKeyIdentifier)
        own_id = own_id or x509.SubjectKeyIdentifier.from_public_key(self.key.public_key())
        issuer_id = x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own_id)
        builder = builder.issuer_name(own.subject).add_extension(issuer_id, critical=False)
        between = [each for each in self.chain if each.issuer != each.subject]
        return [builder.sign(self.key, hashes.SHA256()), *between]


def _subject(name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name[-_MAX_COMMON_NAME_CHARACTERS:])])


def _start(name: str, key: PublicKey, lifetime: datetime.timedelta) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(_subject(name))
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + lifetime)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _as_authority(builder: x509.CertificateBuilder, depth: int | None) -> x509.CertificateBuilder:
    builder = builder.add_extension(x509.BasicConstraints(True, depth), critical=True)
    return builder.add_extension(_key_usage(signs_certificates=True), critical=True)


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
