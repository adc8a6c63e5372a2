"""Makes the profile by which clients on this machine reach the stack, with or without TLS."""

import ipaddress
import ssl
from dataclasses import replace
from pathlib import Path

from cryptography import x509

from sandmesh._config import Endpoint
from sandmesh.profile import Profile
from sandmesh_common import certificates, local_certificate, tls_folder
from sandmesh_common.errors import StartupError
from sandmesh_common.settings import Settings
from sandmesh_local.terminal import say


def local_profile(settings: Settings, api_key: str) -> Profile:
    profile = _native_profile(settings, api_key)
    if (site := settings.e2b_site) is None:
        return profile
    folder = local_certificate.folder_in(settings.home)
    try:
        root = local_certificate.read_root(folder, site.domain) if site.is_local else ""
    except ValueError as error:
        say(f"Warning: E2B's hosts cannot be used until the next start: in {folder}, {error}")
        return profile
    return replace(profile, e2b_domain=site.authority, e2b_root=root)


def _native_profile(settings: Settings, api_key: str) -> Profile:
    """With TLS, it also says what to trust, and which name the certificate is for."""
    if (folder := settings.public_tls_folder) is None:
        return Profile(settings.management_url, settings.data_plane_url, api_key)
    try:
        material = _read(folder)
    except ValueError as error:
        raise StartupError(f"SANDMESH_PUBLIC_TLS_FOLDER: in {folder}, {error}") from None
    # The listeners themselves, since their public name need not resolve on this machine.
    urls = settings.management_url, settings.data_listener_url
    hosts = [Endpoint.parse(url, "listen").host for url in urls]
    roots = certificates.chain_pem(material.roots or material.chain).decode()
    # With the issuer's root as well, the profile outlasts a renewal.
    roots += "" if material.roots else _system_roots()
    return Profile(*urls, api_key, _name_to_expect(material.chain[0], hosts), roots)


def _read(folder: Path) -> tls_folder.Material:
    try:
        return tls_folder.read_material(folder)
    except ValueError:
        # The gateway needs no `ca.crt`, so that may be missing or be for something else.
        return tls_folder.read_material(folder, with_roots=False)


def _name_to_expect(certificate: x509.Certificate, addresses: list[str]) -> str:
    """A name that the certificate is for, or nothing if it is for these addresses."""
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    except x509.ExtensionNotFound:
        common = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
        return str(common[0].value) if common else ""
    covered = names.get_values_for_type(x509.IPAddress)
    if all(ipaddress.ip_address(address) in covered for address in addresses):
        return ""
    choices = [*names.get_values_for_type(x509.DNSName), *map(str, covered), ""]
    return choices[0].replace("*", "sandmesh")


def _system_roots() -> str:
    bundle = ssl.get_default_verify_paths().cafile
    return Path(bundle).read_text(errors="replace") if bundle else ""
