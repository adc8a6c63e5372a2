"""Makes templates of images. Each is imported once for a project, and then found by its digest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandmesh.v1.templates_pb2 import BuildStep
from sandmesh_common.dockerfile.references import Reference, parse_reference
from sandmesh_common.dockerfile.stages import SCRATCH
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings.templates import Mirror
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Template, file_digest
from sandmesh_worker.templates import defaults, fetching, limits, unpacking
from sandmesh_worker.templates.build_env import BuildEnv, BuildState

# An image that an earlier release cached has lost its `ONBUILD` triggers, so its key differs.
_IMAGE = "whole image"


async def from_registry(build: BuildEnv, name: str, step: BuildStep) -> BuildState:
    """Imports an image from the first of its registry's mirrors that has it, or the registry."""
    reference = parse_reference(name)
    for mirror in build.settings.mirrors_of(reference.registry):
        try:
            return await _pull(build, reference, step, mirror)
        except ServiceError as error:
            if error.reason is not Reason.PULL_FAILED:
                raise
            build.log.say(f"passing over a mirror: {error.message}")
    return await _pull(build, reference, step, None)


async def _pull(
    build: BuildEnv, reference: Reference, step: BuildStep, mirror: Mirror | None
) -> BuildState:
    logins = build.request.spec.registry_logins
    async with build.scratch() as folder:
        async with fetching.pulling(
            build.settings, reference, logins, folder, build.budget(), mirror
        ) as pull:
            # Asked even for a cached image, so the cache gives nobody an image they cannot pull.
            digest = await pull.head.digest()
            # Any registry can claim any digest, so HEAD opens the cache only for a repository
            # that has shown the manifest before.
            if digest is None or (
                build.cached(build.key(_IMAGE, digest))
                and not build.cached(_proof_key(build, pull.reference, digest))
            ):
                digest = await pull.resolve()
            step.digest, state = digest, await _cached(build, digest)
            if state is None:
                build.log.say(f"pulling {pull.reference} ({digest})")
                await pull.copy(digest)
        if not build.cached(proof := _proof_key(build, pull.reference, digest)):
            await build.remember(proof, 0)
        with _refusing(f"the image {reference}"):
            return state or await _unpack(build, folder, step)


def _proof_key(build: BuildEnv, reference: Reference, digest: str) -> str:
    return build.key("shown by", reference.registry, reference.repository, digest)


async def from_archive(build: BuildEnv, upload: Path, step: BuildStep) -> BuildState:
    step.digest = await in_thread(file_digest, upload)
    if state := await _cached(build, step.digest):
        return state
    async with build.scratch() as folder:
        with _refusing("the archive"):
            source = await fetching.check_archive(upload, folder, build.budget())
            await fetching.copy_archive(source, folder, build.budget())
            return await _unpack(build, folder, step)


async def from_nothing(build: BuildEnv) -> BuildState:
    if state := await _cached(build, SCRATCH):
        return state
    async with build.scratch() as folder:
        await unpacking.make_disk(folder, folder / "disk", build.budget())
        return await _keep(build, SCRATCH, unpacking.empty_defaults(), folder / "disk")


async def _cached(build: BuildEnv, digest: str) -> BuildState | None:
    entry = build.cached(build.key(_IMAGE, digest))
    if entry is None or entry.template not in build.assets.templates:
        return None
    state = build.state_of(entry.template)
    if not await build.assets.is_intact(state.root):
        return None
    build.log.say("cached")
    return state


async def _unpack(build: BuildEnv, folder: Path, step: BuildStep) -> BuildState:
    step.ran = True
    build.log.say("checking and unpacking its layers")
    disk = build.new_path()
    template = await unpacking.unpack(folder, disk, build.budget(limits.MAX_IMAGE_FILES))
    return await _keep(build, step.digest, defaults.checked(template), disk)


async def _keep(build: BuildEnv, digest: str, template: Template, disk: Path) -> BuildState:
    state = await build.keep(template, disk)
    size = sparse.allocated_bytes(disk)
    await build.remember(build.key(_IMAGE, digest), size, template=state.root)
    return state


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ServiceError(Reason.INVALID_IMAGE, f"{what} is refused: {error}") from None
