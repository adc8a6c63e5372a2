"""Where clients look for roots. An image is too large to search whole, so these are the usual."""

import os
from collections.abc import Iterable, Mapping
from glob import escape, glob

# Where `update-ca-certificates` finds it again when it rebuilds the bundle.
CERTIFICATE = "/usr/local/share/ca-certificates/sandmesh.crt"
HASHED_FOLDER = "/etc/ssl/certs"
BUNDLE = f"{HASHED_FOLDER}/ca-certificates.crt"
RED_HAT_ANCHORS = "/etc/pki/ca-trust/source/anchors"
_OTHER_BUNDLES = (
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
_SYSTEM_KEYSTORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/java/cacerts")
_PREFIXES = (
    *("/usr", "/usr/local", "/usr/local/*jdk*", "/usr/lib/jvm/*", "/opt/*", "/opt/*/*"),
    *("/opt/*/envs/*", "/venv", "/.venv", "/app/*venv", "/app/.venv"),
)
_PREFIXES_IN_A_HOME = (
    *(".local", ".venv", "venv", "*conda*", "*conda*/envs/*", ".pyenv/versions/*"),
    *(".local/share/*/*/*", ".sdkman/candidates/java/*"),
)

# For clients that bring their own roots.
ENVIRONMENT = {
    "AWS_CA_BUNDLE": BUNDLE,
    "CURL_CA_BUNDLE": BUNDLE,
    "DENO_CERT": CERTIFICATE,
    "GIT_SSL_CAINFO": BUNDLE,
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH": BUNDLE,
    "HEX_CACERTS_PATH": BUNDLE,
    "HTTPLIB2_CA_CERTS": BUNDLE,
    "NIX_SSL_CERT_FILE": BUNDLE,
    "NODE_EXTRA_CA_CERTS": CERTIFICATE,
    "PIP_CERT": BUNDLE,
    "REQUESTS_CA_BUNDLE": BUNDLE,
    "SSL_CERT_FILE": BUNDLE,
}


def bundles() -> list[str]:
    return _files((BUNDLE, *_OTHER_BUNDLES))


def homes() -> list[str]:
    return glob("/root/") + glob("/home/*/")


def prefixes(env: Mapping[str, str], cwd: str) -> list[str]:
    """The folders that a Python or a Java may be installed in."""
    named = [os.path.dirname(folder.rstrip("/")) for folder in env.get("PATH", "").split(":")]
    named += [env.get("JAVA_HOME", ""), f"{cwd}/.venv", f"{cwd}/venv"]
    patterns = [*_PREFIXES, *(escape(path) for path in named if path.startswith("/"))]
    patterns += [escape(home) + each for home in homes() for each in _PREFIXES_IN_A_HOME]
    return sorted({os.path.dirname(lib) for each in patterns for lib in glob(f"{each}/lib")})


def keystores(prefixes: Iterable[str]) -> list[str]:
    inside = ("", "/jre", "/lib/jvm")
    own = (f"{prefix}{part}/lib/security/cacerts" for prefix in prefixes for part in inside)
    return _files((*_SYSTEM_KEYSTORES, *own))


def folders_with_certifi(prefixes: Iterable[str]) -> list[str]:
    patterns = (f"{escape(prefix)}/lib/python3.*/*-packages/certifi" for prefix in prefixes)
    return [os.path.dirname(path) for pattern in patterns for path in glob(pattern)]


def _files(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(map(os.path.realpath, filter(os.path.isfile, paths))))
