"""Names an image by what it is built from, so that a later run finds it."""

import hashlib
import tarfile
from typing import IO

from sandmesh._build_inputs import open_packed
from sandmesh.providers.plans import Build, Plan, digest, images_to_pull, is_template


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


def content_name(plan: Plan) -> str:
    """Names the template or snapshot that has the plan's images, whichever folder they are from."""
    built = {name: content_digest(build) for name, build in plan.builds.items()}
    services = plan.project.services
    if plan.docker:
        tags = {name: services[name].get("image") for name in built}
        return f"eval-{digest(built, tags, images_to_pull(plan.project), plan.size)}"
    service = services[plan.main]
    return f"eval-{built.get(plan.main) or digest(service['image'], is_template(service))}"
