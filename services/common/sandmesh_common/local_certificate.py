"""The certificate for a domain under `localhost`, which the gateway makes for itself.

Users are asked to trust its CA. So that CA may only name hosts in the domain, and its key is never
stored.
"""

import contextlib
import datetime
from pathlib import Path

from cryptography import x509

from sandmesh_common import certificates, tls_folder
from sandmesh_common.files import write_atomically

# Apple's systems refuse one that lasts over 825 days. A start renews it once half has passed.
_LIFETIME = datetime.timedelta(days=800)


def folder_in(home: Path) -> Path:
    return home / "gateway" / "e2b-tls"


def ensure(folder: Path, domain: str) -> None:
    """Makes `folder` a TLS folder for `*.domain`, unless it is one that will last."""
    with contextlib.suppress(ValueError):
        read_root(folder, domain)
        leaf = tls_folder.read_material(folder).chain[0]
        left = leaf.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
        if certificates.dns_names(leaf) == [f"*.{domain}"] and left > _LIFETIME / 2:
            return
    signer = certificates.Signer.root(f"Sandmesh, for {domain}", _LIFETIME, 0, domain)
    key, names = certificates.new_key(), [x509.DNSName(f"*.{domain}")]
    chain = signer.leaf(key.public_key(), names, _LIFETIME, certificates.SERVER)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    write_atomically(folder / tls_folder.KEY, certificates.key_pem(key))
    write_atomically(folder / tls_folder.CHAIN, certificates.chain_pem(chain))
    write_atomically(folder / tls_folder.ROOTS, certificates.chain_pem(signer.chain))


def read_root(folder: Path, domain: str) -> str:
    """Returns the CA's certificate. Raises `ValueError`, also if it could name any other host."""
    root = tls_folder.read_material(folder).roots[0]
    if certificates.extension(root, x509.NameConstraints) != certificates.only_hosts_in(domain):
        raise ValueError(f"{tls_folder.ROOTS} is not limited to {domain}")
    return certificates.chain_pem([root]).decode()
