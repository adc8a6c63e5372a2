"""Makes the sandbox's clients trust the deployment's CA, also those that are installed later."""

import os
from collections.abc import Mapping
from contextlib import suppress

from sandmesh_guest import runc_link
from sandmesh_guest.agent import limits
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.notifications import FileWatches, on_new_folders
from sandmesh_guest.descriptors import PUBLIC_ROOTS
from sandmesh_guest.system_files import read_file
from sandmesh_guest.trust import configuration, locations
from sandmesh_guest.trust.stores import Stores


def add_ca(certificate: bytes, public_roots: bytes, env: Mapping[str, str], cwd: str) -> None:
    """Makes the programs that the root has now trust a CA."""
    stores = Stores(certificate)
    stores.add_to_system(public_roots)
    stores.add_to_runtimes(locations.prefixes(env, cwd))
    configuration.configure(stores)


class Trust:
    """Watches for the three things that need more than a file in /etc: certifi, Java and runc."""

    def __init__(self, loop: Loop) -> None:
        self.certificate = b""
        self._keystores = FileWatches(loop, "cacerts", self._on_keystore, limits.WATCHED_FOLDERS)
        runc = FileWatches(loop, "runc", lambda _: runc_link.update(), limits.WATCHED_FOLDERS)
        for folder in runc_link.FOLDERS:
            runc.add(folder)
        runc_link.update()
        # A kernel of the operator's may lack it.
        with suppress(OSError):
            on_new_folders(loop, ("certifi", "security", "uv"), self._on_folder)

    @property
    def environment(self) -> Mapping[str, str]:
        return configuration.ENVIRONMENT if self.certificate else {}

    def install(self, certificate: bytes, env: Mapping[str, str], cwd: str) -> None:
        """`env` and `cwd` are the template's, and say where its programs are."""
        add_ca(certificate, read_file(PUBLIC_ROOTS), env, cwd)
        # If the disk was full, the next wake tries again.
        if certificate.strip() in read_file(locations.BUNDLE):
            self.certificate = certificate

    def _on_folder(self, path: str) -> None:
        if path == configuration.UV_FOLDER:
            configuration.give_way_for_uv()
        elif path.endswith("/lib/security"):
            self._keystores.add(path)
            self._on_keystore(f"{path}/cacerts")
        elif path.endswith("-packages/certifi") and self.certificate and os.path.isdir(path):
            Stores(self.certificate).add_to_python(os.path.dirname(path))

    def _on_keystore(self, path: str) -> None:
        if self.certificate and os.path.isfile(path):
            Stores(self.certificate).add_to_keystore(os.path.realpath(path))
