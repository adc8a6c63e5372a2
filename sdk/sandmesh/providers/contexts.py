"""Names an image by what it is built from, so that a later run finds it."""

import hashlib
import tarfile
from typing import IO

from sandmesh._build_inputs import open_packed
from sandmesh.providers.plans import Build, digest


def open_context(build: Build) -> IO[bytes]:
    """Opens a tar of the files that the build may copy."""
    packed = open_packed(build.context, "context", build.ignore_rules)
    packed.seek(0)
    return packed


def content_digest(build: Build) -> str:
    """Covers the Dockerfile, its arguments and its context, but no time and no local path."""
    files = hashlib.sha256()
    with open_context(build) as packed, tarfile.open(fileobj=packed, mode="r:") as tar:
        for member in tar:
            facts = (member.name, member.type, member.mode, member.linkname, member.size)
            files.update(ascii(facts).encode())
            if member.isreg() and (content := tar.extractfile(member)):
                while piece := content.read(1 << 20):
                    files.update(piece)
    return digest(build.dockerfile, sorted(build.args.items()), build.target, files.hexdigest())
