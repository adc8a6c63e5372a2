"""The real worker over a driver, guest and egress service that can fail at a chosen moment."""

import asyncio
import itertools
import os
import shutil
import subprocess
import tempfile
import threading
import time
from collections import defaultdict
from ipaddress import IPv4Network
from pathlib import Path
from types import SimpleNamespace

import grpc

from sandmesh.v1 import processes_pb2, sandboxes_pb2
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1 import egress_pb2, worker_pb2
from sandmesh_common.settings import Settings
from sandmesh_worker.api.control import MachineServicer
from sandmesh_worker.drivers.interface import Extent, Rates, VmUsage
from sandmesh_worker.drivers.library import MachineDefinition, VmmFiles, VmmLibrary
from sandmesh_worker.gc import collect
from sandmesh_worker.guest.record import key_of_id
from sandmesh_worker.network.egress import Network
from sandmesh_worker.network.slots.layout import slot_at
from sandmesh_worker.sandbox.registry import Registry, find_survivors
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.snapshots.sealer import Sealer
from sandmesh_worker.snapshots.stores import open_storage
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Platform, Shape, Template
from sandmesh_worker.storage.built_in_templates import BuiltInTemplates
from sandmesh_worker.vm.capacity import Capacity
from sandmesh_worker.vm.machine import Launcher
from sandmesh_worker.vm.pool import Pool
from sandmesh_worker.volume import Volume

SHAPE = Shape(vcpus=1, memory_mib=1, disk_mib=64)
PAGE = 4096
STORE_SECRET = b"s" * 32


class Faults:
    """Each call to a fake passes here, and may be failed or held."""

    def __init__(self):
        self.errors = defaultdict(list)
        self.before_each = None
        # What the egress service says, by method. By default, an empty message.
        self.answers = {}

    async def meet(self, call):
        if self.before_each:
            self.before_each(call)
        await asyncio.sleep(0)
        if self.errors[call]:
            raise self.errors[call].pop(0)


class FakeVm:
    """Its memory is one page of text, and so is what it keeps at the start of its disk."""

    def __init__(self, driver, spec, thought, paused, compatibility=""):
        self.version, self.compatibility = driver.version, compatibility or driver.compatibility
        self.id, self.spec, self.thought, self.paused = spec.id, spec, thought, paused
        self.ended = asyncio.Event()
        self._driver = driver
        driver.vms[self.id] = self

    @property
    def on_disk(self):
        with self.spec.writable_disk.open("rb") as disk:
            return disk.read(64).rstrip(b"\0").decode()

    def learn(self, text):
        self.thought = text
        with self.spec.writable_disk.open("r+b") as disk:
            disk.write(text.encode().ljust(64, b"\0"))

    connect = None

    async def pause(self):
        await self._driver.faults.meet("pause")
        self.paused = True

    async def resume(self):
        await self._driver.faults.meet("resume")
        self.paused = False

    async def save(self, device_state, memory):
        await self._driver.faults.meet("save")
        device_state.write_bytes(b"devices")
        memory.write_bytes(self.thought.encode())
        os.truncate(memory, SHAPE.memory_mib << 20)
        return [Extent(0, PAGE)]

    def working_set(self):
        return [Extent(0, PAGE)]

    def unsaved_bytes(self):
        return PAGE

    frozen, written = False, 0

    def freeze(self):
        self.frozen = True

    def thaw(self):
        self.frozen = False

    def written_bytes(self):
        return self.written

    cpu, memory = 0, 0

    def cpu_seconds(self):
        return self.cpu

    def usage(self):
        return VmUsage(self.cpu, self.memory)

    async def wait(self):
        await self.ended.wait()
        return "the guest's kernel panicked"

    async def detach(self):
        pass

    async def destroy(self):
        await self._driver.remove(self.id)


class FakeDriver:
    name = version = compatibility = boot_key = "fake"

    def __init__(self, faults, folder):
        self.vmms = VmmLibrary(folder)
        self.faults = faults
        self.vms = {}

    async def boot(self, spec):
        await self.faults.meet("boot")
        return FakeVm(self, spec, "", paused=False)

    async def restore(self, spec, image):
        await self.faults.meet("restore")
        thought = image.memory.read_bytes().rstrip(b"\0").decode()
        return FakeVm(self, spec, thought, True, image.compatibility)

    def use_vmm(self, version):
        """Gives new VMs a kept VMM, whose one file holds its version."""
        with tempfile.NamedTemporaryFile("w", buffering=1) as program:
            print(version, file=program)
            files = VmmFiles("qemu", version, {"qemu": Path(program.name)})
            kept = self.vmms.add(files, MachineDefinition(revision=1))
        self.version = version
        self.compatibility = self.boot_key = str(kept.compatibility("fake"))
        return kept.manifest.digest

    def kept_vmms(self):
        return []

    def retire_vmms(self, needed, keep_inherited):
        return self.vmms.retire_all_but(
            {e.rpartition("/")[2] for e in (*needed, self.compatibility)}
        )

    def existing(self):
        return list(self.vms)

    async def adopt(self, vm_id):
        return self.vms.get(vm_id)

    async def remove(self, vm_id):
        self.vms.pop(vm_id, None)


class FakeAgentClient:
    has_answered = False

    def __init__(self, connect, processes):
        self._processes = processes

    async def run(self):
        await asyncio.Event().wait()

    async def start_process(self, process, key=None):
        self._processes.add(process, key or key_of_id(process.id)).update(
            processes_pb2.Process(pid=7)
        )
        return process

    async def _answer(self, *arguments, **options):
        await asyncio.sleep(0)

    prepare = set_clock = warm = rehearse = flush = _answer
    paused = resumed = lambda self, **options: None


class FakeSlots:
    capacity = 250

    def __init__(self, settings, faults):
        self.claimed = set()
        self._settings, self._faults = settings, faults

    def get(self, index):
        return slot_at(self._settings, IPv4Network("10.192.0.0/24"), index)

    async def claim(self):
        await self._faults.meet("claim")
        self.claimed.add(index := max(self.claimed, default=0) + 1)
        return self.get(index)

    async def release(self, slot):
        await self._faults.meet("release")
        self.claimed.discard(slot.index)


class FakeEgressChannel:
    def __init__(self, faults):
        self._faults = faults

    def unary_unary(self, path, response_deserializer, **options):
        async def call(request, **options):
            await self._faults.meet(method := path.rpartition("/")[2])
            return self._faults.answers.get(method) or response_deserializer(b"")

        return call


class LockedSealer(Sealer):
    """Seals under a lock, so that the home can be copied as it is at one instant."""

    def __init__(self, lock):
        super().__init__()
        self._lock = lock

    def start(self, snapshot, relatives):
        def seal(*arguments):
            with self._lock:
                snapshot.seal(*arguments)

        super().start(SimpleNamespace(id=snapshot.id, seal=seal), relatives)


def unreachable():
    empty = grpc.aio.Metadata()
    return grpc.aio.AioRpcError(grpc.StatusCode.DEADLINE_EXCEEDED, empty, empty)


def policy(revision, placeholder=""):
    attached = [{"attachment": {"placeholder_env": placeholder}}] if placeholder else []
    return egress_pb2.EgressConfig(revision=revision, credentials=attached)


class FakeHost:
    """One sandbox's worker. Its orders are numbered as a controller would number them."""

    def __init__(self, home, **settings):
        self.home = home
        self.id = new_id("sbx")
        self.folder = home / "sandboxes" / self.id
        self.faults = Faults()
        self.driver = FakeDriver(self.faults, home / "vmms")
        self.settings = Settings(home=home, worker_disk_reserve_mib=16, **settings)
        self.slots = FakeSlots(self.settings, self.faults)
        self.generation = self.sequence = 0
        self.agent = "sha256:agent"
        self._versions = itertools.count()
        self._sealing = threading.Lock()

    async def start_worker(self):
        assets = AssetLibrary(self.home / "assets")
        (file := self.home / "file").touch()
        for digest in ("sha256:kernel", "sha256:root", self.agent):
            assets.add_file(file, digest)
        assets.trust("sha256:root")
        platform = Platform(kernel="sha256:kernel", initramfs="sha256:kernel", agent=self.agent)
        template = assets.add_template(Template(disk="sha256:root", user="", cwd="", env={}))
        self.default = BootSpec(platform=platform, template=template, shape=SHAPE)
        survivors = await find_survivors(self.home, self.driver)
        self.slots.claimed = survivors.slots
        launcher = Launcher(
            self.driver,
            Network(FakeEgressChannel(self.faults), self.slots),
            assets,
            Rates.of(self.settings),
        )
        capacity = Capacity(self.settings, Volume(self.home))
        images, archive = open_storage(self.settings, self.home, launcher, capacity, "fake")
        archive.join(STORE_SECRET)
        archive.sealer = LockedSealer(self._sealing)
        archive.seal_leftovers()
        self.worker = Worker(
            launcher=launcher,
            images=images,
            archive=archive,
            built_in=BuiltInTemplates(
                (), self.home / "cache", assets, capacity.reserving, self.home / "built-in.json"
            ),
            capacity=capacity,
            pool=Pool(
                self.settings, self.home, launcher, images.boot_snapshots, capacity, self.default
            ),
            platform=platform,
            base_template=self.default.template,
            versions=self._versions,
        )
        self.registry = Registry(self.home, self.worker)
        await self.registry.recover(survivors)
        self.api = MachineServicer(self.worker, self.registry)

    async def stop_worker(self):
        await self.registry.detach()
        await self.worker.archive.sealer.close()

    async def replace_worker(self):
        await self.stop_worker()
        await self.start_worker()

    def kill_worker(self):
        """As `kill -9`: the next worker finds the host as it is now, whatever this one undoes."""
        frozen = self.home.with_name("frozen")
        with self._sealing:
            subprocess.run(["cp", "--archive", self.home, frozen], check=True)
        vms = {vm: vm.paused for vm in self.driver.vms.values()}

        async def replace():
            await self.stop_worker()
            shutil.rmtree(self.home)
            frozen.rename(self.home)
            self.driver.vms = {vm.id: vm for vm in vms}
            for vm, paused in vms.items():
                vm.paused = paused
            await self.start_worker()

        return replace()

    async def collect(self):
        await collect(self.worker, self.registry, self.default, ())

    @property
    def sandbox(self):
        return self.registry.get(self.id)

    @property
    def vm(self):
        (vm,) = self.driver.vms.values()
        return vm

    @property
    def state(self):
        name = sandboxes_pb2.State.Name(self.sandbox.status.observe().state)
        return name.removeprefix("STATE_").lower()

    def order(self, verb, **fields):
        """The next order, as a function that sends it each time that it is called."""
        self.sequence += 1
        if verb in ("Start", "Rollback"):
            self.generation += 1
            fields = {
                "lease_expire_time": {"seconds": int(time.time()) + 3600},
                "template_digest": self.default.template,
                "resources": self.default.shape.model_dump(),
                "egress": policy(1),
            } | fields
        fence = {"sandbox_id": self.id, "generation": self.generation, "sequence": self.sequence}
        if verb == "Rollback":
            last = fields.pop("last_snapshot_id", "")
            fields = {"start": fields | {"fence": fence}, "last_snapshot_id": last}
        else:
            fields["fence"] = fence
        request = getattr(worker_pb2, f"{verb}SandboxRequest")(**fields)
        return lambda: getattr(self.api, f"{verb}Sandbox")(request, None)

    async def do(self, verb, **fields):
        return await self.order(verb, **fields)()

    async def suspend(self):
        return (await self.do("Suspend", snapshot_id=new_id("snp"))).snapshot.id

    async def stop(self):
        await self.do("Stop", failure=ServiceError(Reason.WORKER_LOST, "silent").to_status())

    async def apply(self, config):
        request = worker_pb2.ApplyEgressRequest(sandbox_id=self.id, egress=config)
        return await self.api.ApplyEgress(request, None)

    async def delete(self):
        request = worker_pb2.DeleteSandboxRequest(sandbox_id=self.id)
        return await self.api.DeleteSandbox(request, None)

    async def start_process(self, **fields):
        fields = {"id": new_id("prc"), "sandbox_id": self.id, "argv": ["sleep"]} | fields
        process = processes_pb2.Process(**fields)
        return await self.api.StartProcess(worker_pb2.StartProcessRequest(process=process), None)
