"""The variables that point E2B's SDKs at the local stack."""

import hashlib
import os
import ssl
from pathlib import Path

from sandmesh.cli.printing import complain
from sandmesh.errors import ConfigurationError
from sandmesh.profile import Profile, write_private

# Each variable names a file of roots to trust. While it is unset, clients read the first of these
# others that is set, or else the system's roots. Node adds the file to roots of its own.
_BUNDLES = {
    "SSL_CERT_FILE": (),
    "REQUESTS_CA_BUNDLE": ("CURL_CA_BUNDLE", "SSL_CERT_FILE"),
    "NODE_EXTRA_CA_CERTS": (),
}


def e2b_variables(profile: Profile, path: Path) -> dict[str, str]:
    """Returns the variables, and writes the files of roots that some of them name."""
    # Without both URLs or a domain, an SDK would send requests to the hosted service.
    if not profile.data_url:
        raise ConfigurationError(f"{path} has no data_url, which E2B's SDKs need")
    variables = {
        "E2B_API_URL": f"{profile.url.rstrip('/')}/e2b",
        "E2B_SANDBOX_URL": profile.data_url.rstrip("/"),
        "E2B_API_KEY": f"e2b_{profile.api_key.removeprefix('smk_')}",
    }
    if profile.e2b_domain:
        variables["E2B_DOMAIN"] = profile.e2b_domain
    if profile.e2b_root:
        for name in _BUNDLES:
            try:
                variables[name] = str(_write_bundle(name, profile.e2b_root))
            except OSError as error:
                complain(f"{name} is left as it is: {error.filename}: {error.strerror}")
    return variables


def _write_bundle(variable: str, root: str) -> Path:
    """Writes what `variable` has clients trust now, and `root`."""
    system = ssl.get_default_verify_paths().openssl_cafile
    named = (os.environ.get(name, "") for name in (variable, *_BUNDLES[variable]))
    default = os.devnull if variable.startswith("NODE") else system
    trusted = Path(next(filter(os.path.exists, named), default)).read_text(errors="replace")
    text = trusted if root in trusted else f"{trusted}\n{root}"
    # By its content, so that a shell with other roots of its own changes nothing for this one.
    name = hashlib.sha256(text.encode()).hexdigest()[:16]
    bundle = Path.home() / ".local" / "share" / "sandmesh" / f"roots-{name}.pem"
    write_private(bundle, text)
    return bundle
