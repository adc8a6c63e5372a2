"""Makes templates of images. Each is imported once for a project, and then found by its digest."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sandmesh.v1.templates_pb2 import BuildStep
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.dockerfile.stages import SCRATCH
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Template, file_digest
from sandmesh_worker.templates import defaults, fetching, limits, unpacking
from sandmesh_worker.templates.build_env import State, Workshop


async def from_registry(shop: Workshop, name: str, step: BuildStep) -> State:
    reference, logins = parse_reference(name), shop.request.spec.registry_logins
    async with shop.scratch() as folder:
        async with fetching.pulling(
            shop.settings, reference, logins, folder, shop.budget()
        ) as pull:
            # Asked even for a cached image, so the cache gives nobody an image they cannot pull.
            step.digest = await pull.resolve()
            if state := await _cached(shop, step.digest):
                return state
            shop.log.say(f"pulling {reference} ({step.digest})")
            await pull.copy(step.digest)
        with _refusing(f"the image {reference}"):
            return await _unpack(shop, folder, step)


async def from_archive(shop: Workshop, upload: Path, step: BuildStep) -> State:
    step.digest = await in_thread(file_digest, upload)
    if state := await _cached(shop, step.digest):
        return state
    async with shop.scratch() as folder:
        with _refusing("the archive"):
            source = await fetching.check_archive(upload, folder, shop.budget())
            await fetching.copy_archive(source, folder, shop.budget())
            return await _unpack(shop, folder, step)


async def from_nothing(shop: Workshop) -> State:
    if state := await _cached(shop, SCRATCH):
        return state
    async with shop.scratch() as folder:
        await unpacking.make_disk(folder, folder / "disk", shop.budget())
        return await _keep(shop, SCRATCH, unpacking.empty_defaults(), folder / "disk")


async def _cached(shop: Workshop, digest: str) -> State | None:
    entry = shop.cached(shop.key("image", digest))
    if entry is None or entry.template not in shop.assets.templates:
        return None
    state = shop.state_of(entry.template)
    if not await shop.assets.is_intact(state.root):
        return None
    shop.log.say("cached")
    return state


async def _unpack(shop: Workshop, folder: Path, step: BuildStep) -> State:
    step.ran = True
    shop.log.say("checking and unpacking its layers")
    disk = shop.new_path()
    template = await unpacking.unpack(folder, disk, shop.budget(limits.MAX_IMAGE_FILES))
    return await _keep(shop, step.digest, defaults.checked(template), disk)


async def _keep(shop: Workshop, digest: str, template: Template, disk: Path) -> State:
    state = await shop.keep(template, disk)
    size = sparse.allocated_bytes(disk)
    await shop.remember(shop.key("image", digest), size, template=state.root)
    return state


@contextmanager
def _refusing(what: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ServiceError(Reason.INVALID_IMAGE, f"{what} is refused: {error}") from None
