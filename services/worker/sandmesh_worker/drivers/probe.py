"""Tries a boot, a save and a restore, since an open /dev/kvm proves none of them."""

import asyncio
import json
import os
import shutil
from contextlib import AsyncExitStack, suppress
from pathlib import Path

from sandmesh_common.files import write_atomically
from sandmesh_guest.assets import BootAssets, make_writable_disk
from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.interface import Driver, DriverError, MemoryImage, Rates, Vm, VmSpec
from sandmesh_worker.threads import in_own_thread

RESULT_FILE = "probe.json"
VM_ID = "probe"
MEMORY_MIB = 256
DISK_MIB = 64
RETRY_SECONDS = 0.05


async def failure(driver: Driver, folder: Path, assets: BootAssets, rates: Rates) -> str | None:
    """Says why `driver` cannot run a guest, or returns `None` if it can.

    A success is remembered until the VMM, the host or the guest's kernel changes.
    """
    result_file = folder / RESULT_FILE
    passed = json.dumps({"passed": [driver.boot_key, assets.kernel.digest]}).encode()
    if result_file.exists() and result_file.read_bytes() == passed:
        return None
    await driver.remove(VM_ID)
    scratch = folder / "probe"
    async with AsyncExitStack() as undo:
        undo.push_async_callback(asyncio.to_thread, shutil.rmtree, scratch, ignore_errors=True)
        undo.push_async_callback(driver.remove, VM_ID)
        spec = await in_own_thread(lambda: _prepare(scratch, assets, rates))
        try:
            await _boot_save_and_restore(driver, spec, scratch)
        except DriverError as error:
            return str(error)
    write_atomically(result_file, passed)
    return None


async def _boot_save_and_restore(driver: Driver, spec: VmSpec, scratch: Path) -> None:
    vm = await driver.boot(spec)
    await _wait_for_agent(vm, "a boot")
    await vm.pause()
    image = MemoryImage(scratch / "devices", scratch / "memory")
    await vm.save(image.device_state, image.memory)
    await vm.destroy()
    vm = await driver.restore(spec, image)
    await vm.resume()
    await _wait_for_agent(vm, "a restore")


async def _wait_for_agent(vm: Vm, after: str) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.PROBE_SECONDS):
            while True:
                with suppress(ConnectionError):
                    await vm.connect()
                    return
                with suppress(TimeoutError):
                    reason = await asyncio.wait_for(vm.wait(), RETRY_SECONDS)
                    raise DriverError(f"after {after}, {reason}")
    raise DriverError(f"the guest did not answer within {limits.PROBE_SECONDS:.0f} s of {after}")


def _prepare(scratch: Path, assets: BootAssets, rates: Rates) -> VmSpec:
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()

    def beside_jails(source: Path) -> Path:
        if source.stat().st_dev == scratch.stat().st_dev:
            with suppress(OSError):
                os.link(source, scratch / source.name)
                return scratch / source.name
        return Path(shutil.copyfile(source, scratch / source.name))

    make_writable_disk(scratch / "writable", DISK_MIB)
    return VmSpec(
        id=VM_ID,
        vcpus=1,
        memory_mib=MEMORY_MIB,
        kernel=beside_jails(assets.kernel.path),
        initramfs=beside_jails(assets.initramfs.path),
        agent_disk=beside_jails(assets.agent_disk.path),
        template_disk=beside_jails(assets.base.path),
        writable_disk=scratch / "writable",
        rates=rates,
    )
