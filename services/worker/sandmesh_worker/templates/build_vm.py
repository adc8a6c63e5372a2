"""The one VM in which a build's steps run. It is booted only when a step is not cached."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from pathlib import Path

from sandmesh.policy import Why, handshake_hint, suggest
from sandmesh_common.internal.v1.egress_pb2 import EgressConfig, ReadEgressLogRequest
from sandmesh_guest.assets import make_writable_disk
from sandmesh_guest.kernels import WARM_UP_LABEL
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.guest import Processes
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import BootSpec, Shape
from sandmesh_worker.templates import limits, scrubbing
from sandmesh_worker.vm.machine import Machine

_HOSTNAME = "build"


class BuildVm:
    """Keeps a VM running from step to step, and replaces it when a step needs other files."""

    def __init__(
        self,
        worker: Worker,
        build_id: str,
        folder: Path,
        shape: Shape,
        egress: EgressConfig,
        masked: tuple[bytes, ...],
    ) -> None:
        self._worker = worker
        self._id = build_id
        self._folder = folder
        self._disk = folder / "disk"
        self._shape = shape
        self._egress = egress
        self._masked = masked
        self._undo = AsyncExitStack()
        self._live: tuple[Machine, Processes] | None = None
        # The template and the saved disk that the VM's files now equal.
        self._state: tuple[str, Path | None] | None = None

    @asynccontextmanager
    async def at(self, template: str, changes: Path | None) -> AsyncIterator[Commands]:
        """A guest whose files are the template's, with a saved writable disk over them."""
        if self._live is None or self._state != (template, changes):
            await self.close()
            self._live = await self._boot(template, changes)
            self._state = (template, changes)
        machine, processes = self._live
        async with machine.calling() as agent:
            yield Commands(agent, processes, self._masked)

    async def save(self, commands: Commands, target: Path) -> None:
        """Copies the writable disk as a layer, with nothing of the files that were deleted."""
        self._worker.capacity.require_disk("save a step")
        await scrubbing.copy_scrubbed(commands, self._disk, target)

    def now_equals(self, template: str, changes: Path) -> None:
        """Notes that the VM's files equal this saved disk, so that the next step can reuse it."""
        self._state = (template, changes)

    async def explain_failure(self, failure: str) -> str:
        """Adds to a command's failure what the egress log says would have helped."""
        request = ReadEgressLogRequest(sandbox_id=self._id, denied_only=True, limit=100)
        entries = (await self._worker.launcher.network.read_log(request)).entries
        denied = [entry for entry in entries if entry.reason != Why.HANDSHAKE_FAILED]
        if rules := ", ".join(suggest(denied)[: limits.MAX_SUGGESTED_RULES]):
            failure = f"the network policy did not allow {rules}, and {failure}"
        return "; ".join(filter(None, (failure, handshake_hint(entries))))

    async def close(self) -> None:
        self._live = None
        await self._undo.aclose()

    async def _boot(self, template: str, changes: Path | None) -> tuple[Machine, Processes]:
        worker, launcher, undo = self._worker, self._worker.launcher, self._undo
        boot_spec = BootSpec(platform=worker.platform, template=template, shape=self._shape)
        self._folder.mkdir(mode=0o700)
        undo.push_async_callback(remove_folder, self._folder)
        # A boot snapshot saves a boot, unless a start command, service or kernel is running in it.
        defaults = launcher.assets.template(template)
        quiet = not (defaults.start or defaults.service or WARM_UP_LABEL in defaults.labels)
        image = None
        if changes:
            await in_thread(sparse.clone, changes, self._disk)
        elif quiet and worker.images.boot_snapshots.find(boot_spec, launcher.driver.boot_key):
            boot_snapshot = await worker.images.boot_snapshot(boot_spec)
            await in_thread(sparse.clone, boot_snapshot.disk, self._disk)
            image = boot_snapshot.image
        else:
            await in_thread(make_writable_disk, self._disk, self._shape.disk_mib)
        processes = Processes(self._folder / "output", self._id)
        slot = await launcher.claim_slot(undo, boot_spec.shape)
        await launcher.network.enforce(slot, self._id, self._egress)
        machine = await launcher.launch(undo, boot_spec, slot, self._disk, image, processes)
        await machine.resume()
        async with machine.calling() as agent:
            identity = launcher.identity(_HOSTNAME, boot_spec, {})
            await agent.prepare(replace(identity, user="", cwd="/", env={}, building=True))
        return machine, processes
