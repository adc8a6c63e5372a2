"""Adds the CA to the trust stores of a root, and takes it out again."""

import os
from collections.abc import Iterable, Sequence

from sandmesh_guest.system_files import read_file
from sandmesh_guest.trust import certificates, keystores, locations, nss
from sandmesh_guest.trust.edits import Edits
from sandmesh_guest.trust.locations import BUNDLE, CERTIFICATE, HASHED_FOLDER

# Python runs it at each start. Many programs name certifi's bundle outright, and read no variable.
# That file is left alone, since it may be packed up and run outside the sandbox.
_CERTIFI_HOOK = f"""\
import os, sys
class SandmeshCertifi:
    def find_spec(self, name, path=None, target=None):
        if name != "certifi.core":
            return None
        from importlib.machinery import PathFinder
        spec = PathFinder.find_spec(name, path)
        if spec:
            run = spec.loader.exec_module
            def exec_module(module):
                run(module)
                module.where = lambda: {BUNDLE!r}
            spec.loader.exec_module = exec_module
        return spec
if sys.version_info[0] > 2 and os.path.exists({CERTIFICATE!r}):
    sys.meta_path.insert(0, SandmeshCertifi())
"""
_CERTIFI_HOOK_LINE = f"import sys; exec({_CERTIFI_HOOK!r}, {{}})\n".encode()


class Stores:
    """Puts one CA in place of the one that the root had before, if any."""

    def __init__(self, pem: bytes) -> None:
        self.edits = Edits()
        self._pem = pem.strip() + b"\n"
        self._earlier_pem = read_file(CERTIFICATE)
        self.certificates = certificates.parse(pem)
        try:
            self._replaced = [*self.certificates, *certificates.parse(self._earlier_pem)]
        except (ValueError, IndexError):
            self._earlier_pem, self._replaced = b"", self.certificates

    def add_to_system(self, public_roots: bytes) -> None:
        """`public_roots` are for an image that has none."""
        bundles = {path: content for path in locations.bundles() if (content := read_file(path))}
        if not read_file(BUNDLE):
            bundles[BUNDLE] = next(iter(bundles.values()), public_roots)
        for path, content in bundles.items():
            if self._earlier_pem != self._pem:
                content = content.replace(self._earlier_pem, b"")
            if self._pem not in content:
                content = content.rstrip(b"\n") + b"\n" + self._pem
            self.edits.write(path, content)
        self.edits.write(CERTIFICATE, self._pem)
        # As `update-ca-certificates` names them. A Java that is installed later reads the first.
        self.edits.link(f"{HASHED_FOLDER}/sandmesh.pem", CERTIFICATE)
        for certificate in self.certificates:
            self.edits.link(f"{HASHED_FOLDER}/{certificate.subject_hash}.0", "sandmesh.pem")
        if os.path.isdir(locations.RED_HAT_ANCHORS):
            self.edits.write(f"{locations.RED_HAT_ANCHORS}/sandmesh.crt", self._pem)

    def add_to_runtimes(self, prefixes: Sequence[str]) -> None:
        for path in locations.keystores(prefixes):
            self.add_to_keystore(path)
        for folder in locations.folders_with_certifi(prefixes):
            self.add_to_python(folder)

    def add_to_keystore(self, path: str) -> None:
        wanted, unwanted = _ders(self.certificates), _ders(self._replaced)
        if not all(map(read_file(path).__contains__, wanted)):
            self.edits.update(path, lambda store: keystores.edit(store, unwanted, wanted))

    def add_to_python(self, site_packages: str) -> None:
        self.edits.write(f"{site_packages}/sandmesh-ca.pth", _CERTIFI_HOOK_LINE)

    def add_to_browsers(self, homes: Iterable[str]) -> None:
        for home in homes:
            newer = f"{home}.local/share/pki/nssdb/cert9.db"
            path = newer if os.path.exists(newer) else f"{home}.pki/nssdb/cert9.db"
            self.edits.update(
                path, lambda old: nss.edit(old, self._replaced, self.certificates), 0o600
            )

    def remove(self, prefixes: Sequence[str]) -> None:
        """Takes the CA out of the stores that programs have made from the system's."""
        for path in locations.bundles():
            self.edits.update(path, lambda bundle: bundle.replace(self._pem, b""))
        unwanted = _ders(self.certificates)
        for path in locations.keystores(prefixes):
            if any(map(read_file(path).__contains__, unwanted)):
                self.edits.update(path, lambda store: keystores.edit(store, unwanted, []))


def _ders(parsed: Iterable[certificates.Certificate]) -> list[bytes]:
    return [each.der for each in parsed]
