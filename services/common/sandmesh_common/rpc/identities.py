"""A service's own certificate, and the id that a worker's key gives it."""

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from sandmesh_common import certificates
from sandmesh_common.ids import derived_id
from sandmesh_common.rpc.names import Peer, Service
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.tls_folder import CHAIN, Material, TlsFolder


def load_identity(settings: TransportSettings, service: Service) -> TlsFolder:
    """Loads the service's TLS folder, whose certificate must name that service."""

    def check(material: Material) -> None:
        own = Peer(service)
        if Peer.named_by(certificates.dns_names(material.chain[0])) != own:
            raise ValueError(f"{CHAIN} must have the DNS name {own.name}, and no other service's")
        usages = certificates.extension(material.chain[0], x509.ExtendedKeyUsage)
        if usages and not set(usages) >= set(certificates.SERVER_AND_CLIENT):
            raise ValueError(f"{CHAIN} must allow both server auth and client auth")

    return TlsFolder(settings.tls_folder, "SANDMESH_TLS_FOLDER", check)


def worker_id_of(key: certificates.PublicKey) -> str:
    """Derives a worker's id from its public key.

    So only the holder of one key can ever be a given worker, and no table says who that is.
    """
    return derived_id("wrk", key.public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo))
