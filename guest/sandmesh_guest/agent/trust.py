"""Makes every common TLS client trust the deployment's CA, without running any of their tools."""

import os

from sandmesh_guest.agent.linux import read_file, write_file

# Where `update-ca-certificates` finds it again when it rebuilds the bundle.
_CERTIFICATE = "/usr/local/share/ca-certificates/sandmesh.crt"
_RED_HAT_ANCHORS = "/etc/pki/ca-trust/source/anchors"
_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
_OTHER_BUNDLES = (
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
# For clients that bring their own roots.
ENVIRONMENT = {
    "AWS_CA_BUNDLE": _BUNDLE,
    "CURL_CA_BUNDLE": _BUNDLE,
    "DENO_CERT": _CERTIFICATE,
    "GIT_SSL_CAINFO": _BUNDLE,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": _BUNDLE,
    "NODE_EXTRA_CA_CERTS": _CERTIFICATE,
    "PIP_CERT": _BUNDLE,
    "REQUESTS_CA_BUNDLE": _BUNDLE,
    "SSL_CERT_FILE": _BUNDLE,
}


def install(certificate: bytes, public_roots: int) -> None:
    """Adds the CA to the image's bundles, in place of an earlier one.

    `public_roots` is an open file of root certificates, for images with none.
    """
    certificate = certificate.strip() + b"\n"
    earlier = read_file(_CERTIFICATE)
    bundles = {os.path.realpath(path): read_file(path) for path in (_BUNDLE, *_OTHER_BUNDLES)}
    bundles = {path: content for path, content in bundles.items() if content}
    if not read_file(_BUNDLE):
        roots = os.pread(public_roots, os.fstat(public_roots).st_size, 0)
        bundles[_BUNDLE] = next(iter(bundles.values()), roots)
    for path, content in bundles.items():
        if earlier:
            content = content.replace(earlier, b"")
        write_file(path, content.rstrip(b"\n") + b"\n" + certificate)
    write_file(_CERTIFICATE, certificate)
    if os.path.isdir(_RED_HAT_ANCHORS):
        write_file(f"{_RED_HAT_ANCHORS}/sandmesh.crt", certificate)
    # Also for a sudo that is installed later.
    keep = f'Defaults env_keep += "{" ".join(ENVIRONMENT)}"\n'
    write_file("/etc/sudoers.d/sandmesh-ca", keep.encode(), 0o440)
