"""Launches Firecracker under its jailer, and configures and controls it through its API."""

import asyncio
import os
import re
from contextlib import ExitStack
from pathlib import Path

from sandmesh_common.compatibility import name_processor
from sandmesh_common.host import facts
from sandmesh_worker.drivers import host, limits
from sandmesh_worker.drivers import jail as jails
from sandmesh_worker.drivers.firecracker import api, machine, memory, release
from sandmesh_worker.drivers.interface import VmSpec
from sandmesh_worker.drivers.jail import Jail, Streams
from sandmesh_worker.drivers.library import KeptVmm, VmmFiles
from sandmesh_worker.drivers.pages import Region
from sandmesh_worker.drivers.process import Launch, find_kernel_thread
from sandmesh_worker.drivers.tap import open_tap
from sandmesh_worker.drivers.vmm import VmmError

API_SOCKET = "api.sock"
LOG_PIPE = "log"
AGENT_PORT = 1024
# Each VM has a `--chroot-base-dir` of its own, and the jailer's ids allow no underscore.
JAILER_ID = "vm"
# Saved vCPU state is valid only on the processor model that it came from.
PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model")
LOAD_REQUEST: api.Body = {
    "snapshot_path": f"/{jails.DEVICE_STATE}",
    "mem_backend": {"backend_type": "File", "backend_path": f"/{jails.MEMORY}"},
    "resume_vm": False,
}
_MEMORY_REFUSED = "open on the memory backing file"


class Firecracker:
    """Implements `Vmm` with Firecracker, on KVM."""

    hardware_isolation = True
    root = f"{release.PROGRAM}/{JAILER_ID}/root"

    def __init__(self, programs: release.Programs, folder: Path) -> None:
        self.files = release.vmm_files(programs.firecracker, programs.version)
        self.machine = machine.MACHINE
        processor = facts.processor()
        model = "-".join(processor.get(name, "") for name in PROCESSOR_FIELDS)
        self.processor = name_processor(model, facts.processor_flags())
        self._jailer = host.copy_program(programs.jailer, folder / "jailer")

    def prepare_launch(
        self, kept: KeptVmm, jail: Jail, spec: VmSpec, restoring: bool, opened: ExitStack
    ) -> Launch:
        if not spec.offline:
            os.close(open_tap(spec.tap, jail.uid))
        # Otherwise Firecracker's own messages would be mixed into the guest's console.
        os.link(jail.log_pipe, jail.root / LOG_PIPE)
        os.chown(jail.log_pipe, jail.uid, jail.uid)
        return Launch(
            [
                *(self._jailer, "--id", JAILER_ID, "--exec-file", kept.folder / release.PROGRAM),
                *("--uid", str(jail.uid), "--gid", str(jail.uid)),
                *("--chroot-base-dir", jail.folder, "--", "--api-sock", f"/{API_SOCKET}"),
                *("--log-path", f"/{LOG_PIPE}", "--level", "Error"),
            ]
        )

    async def boot(self, jail: Jail, spec: VmSpec, pid: int) -> list[Region]:
        await _until_listening(jail)
        version = release.number(self.files.version)
        for route, body in machine.boot_requests(spec, version).items():
            await _request(jail, "PUT", route, body)
        parts = memory.part_sizes(spec.memory_mib * limits.MIB, version)
        return await asyncio.to_thread(memory.find_regions, pid, parts)

    async def reset(self, jail: Jail) -> None:
        """Firecracker has no reset, and KVM's timer needs no measuring."""

    async def load(self, jail: Jail, spec: VmSpec) -> None:
        await _until_listening(jail)
        await _request(jail, "PUT", "/snapshot/load", LOAD_REQUEST)
        for route, body in machine.rate_limit_requests(spec).items():
            await _request(jail, "PATCH", route, body)

    def kernel_thread(self, pid: int) -> int | None:
        # It injects the interval timer's interrupts, as often as the guest asks.
        return find_kernel_thread(f"kvm-pit/{pid}", after=pid)

    async def identify(self, jail: Jail, pid: int) -> VmmFiles:
        version = str((await _request(jail, "GET", "/version")).get("firecracker_version"))
        if not re.fullmatch(release.VERSION, version):
            raise VmmError("Firecracker's version is malformed")
        # Not the jail's file, which the VMM's user may replace.
        return release.vmm_files(Path(f"/proc/{pid}/exe"), version)

    async def pause(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", {"state": "Paused"})

    async def resume(self, jail: Jail) -> None:
        await _request(jail, "PATCH", "/vm", {"state": "Resumed"})

    async def is_paused(self, jail: Jail) -> bool:
        return (await _request(jail, "GET", "/")).get("state") != "Running"

    async def save_devices(self, jail: Jail, name: str) -> None:
        # Firecracker cannot be asked for its devices alone. But it writes them first, and a folder
        # in place of the memory file stops it there. Whatever memory it wrote would be thrown
        # away, and would count against the VM's limit until the host had flushed it.
        body: api.Body = {
            "snapshot_type": "Full",
            "snapshot_path": f"/{name}",
            "mem_file_path": "/",
        }
        try:
            await _request(jail, "PUT", "/snapshot/create", body)
        except VmmError as error:
            if _MEMORY_REFUSED not in str(error):
                raise

    async def connect(self, jail: Jail) -> Streams:
        reader, writer = await jails.connect(jail.root / machine.VSOCK_SOCKET)
        try:
            writer.write(f"CONNECT {AGENT_PORT}\n".encode())
            if re.fullmatch(rb"OK \d+\n", await reader.readline()):
                return reader, writer
            raise ConnectionRefusedError("the agent does not listen")
        except BaseException as error:
            writer.transport.abort()
            if isinstance(error, ValueError):
                raise ConnectionResetError("Firecracker's answer is too long") from error
            raise


async def _request(jail: Jail, method: str, route: str, body: api.Body | None = None) -> api.Body:
    return await api.request(jail.root / API_SOCKET, method, route, body)


async def _until_listening(jail: Jail) -> None:
    while True:
        try:
            _, writer = await jails.connect(jail.root / API_SOCKET)
        except ConnectionError:
            await asyncio.sleep(limits.POLL_SECONDS)
        else:
            writer.transport.abort()
            return
