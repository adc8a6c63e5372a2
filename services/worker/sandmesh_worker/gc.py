"""Garbage-collects unused memory images, boot snapshots, templates, kernels and VMMs."""

import time
from collections.abc import Collection, Iterable

from sandmesh_worker import limits
from sandmesh_worker.blocking import remove_folder
from sandmesh_worker.changes.comparer import own_template
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.snapshots.shared_archive import SharedArchive
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.boot_snapshots import BootSnapshot


def unwanted_boot_snapshots(
    unreferenced: Iterable[BootSnapshot], useful: Collection[str], default: BootSpec, now: float
) -> set[str]:
    """Of the boot snapshots that no VM or snapshot needs, those that no create is likely to."""
    unwanted, spare = set(), []
    for boot_snapshot in unreferenced:
        if boot_snapshot.manifest.id not in useful:
            unwanted.add(boot_snapshot.manifest.id)
        elif boot_snapshot.manifest.boot_spec != default:
            spare.append(boot_snapshot)
    spare.sort(key=lambda boot_snapshot: boot_snapshot.last_used, reverse=True)
    surplus = spare[limits.MAX_SPARE_BOOT_SNAPSHOTS :]
    return unwanted | {b.manifest.id for b in surplus if now - b.last_used > limits.RECENT_SECONDS}


async def collect(
    worker: Worker,
    registry: Registry,
    default: BootSpec,
    wanted_templates: Collection[str],
    needed_templates: Collection[str] = (),
    *,
    drop_caches: bool = False,
    building: bool = False,
) -> None:
    """Runs one garbage collection.

    It keeps the wanted templates, which the controller may yet ask for, and the needed ones, which
    builds are using. With `drop_caches` it keeps nothing only because that may be wanted again,
    but for the default boot snapshot, and those that a build or a comparison may be about to use.
    """
    # Decided without an await, so that no start can begin to use what is about to be removed.
    registry.forget_old_tombstones()
    vm_infos = [sandbox.record.vm_info for sandbox in registry if sandbox.record.vm_info]
    used = {vm_info.snapshot_id for vm_info in vm_infos} | {box.reading for box in registry}
    in_use, archive = set(filter(None, used)), worker.archive
    templates = {default.template, *worker.built_in.digests, *needed_templates}
    templates.update(filter(None, (own_template(worker.launcher.assets), *worker.comparing)))
    if isinstance(archive, SharedArchive):
        templates.update(box.record.template for box in registry if box.record.has_disk)
        templates, folders = archive.trim(
            in_use, vm_infos, templates, wanted_templates, disk_is_short=drop_caches
        )
        known = not archive.fetching
    else:
        templates.update(wanted_templates, (box.record.template for box in registry))
        suspended = {box.record.suspended_in.id for box in registry if box.record.suspended_in}
        # A manifest that cannot be read or found may name anything, and may yet be repaired.
        folders, known = [], all(map(archive.manifests.get, {*archive.manifests, *suspended}))
    folders += worker.images.retire_unpacked(in_use, archive.manifests)

    manifests = [manifest for manifest in archive.manifests.values() if manifest]
    adding = worker.built_in.copying or any(sandbox.status.starting for sandbox in registry)
    if known and not adding:
        library, driver = worker.images.boot_snapshots, worker.launcher.driver
        referenced = {each.boot_snapshot_id for each in vm_infos} | {
            each.boot_snapshot_id for each in manifests
        }
        keep_caches = building or worker.comparing or not drop_caches
        useful = {
            boot_snapshot_id
            for boot_snapshot_id, boot_snapshot in library.by_id.items()
            if boot_snapshot.serves_creates(driver.boot_key)
            and boot_snapshot.manifest.boot_spec.platform == worker.platform
            and boot_snapshot.manifest.boot_spec.template in templates
            and (keep_caches or boot_snapshot.manifest.boot_spec == default)
        }
        unreferenced = [
            boot_snapshot for key, boot_snapshot in library.by_id.items() if key not in referenced
        ]
        folders += library.retire(
            unwanted_boot_snapshots(unreferenced, useful, default, time.monotonic())
        )
        boot_specs = [
            default,
            *(each.boot_spec for each in vm_infos),
            *(each.boot_spec for each in manifests),
        ]
        worker.launcher.assets.keep_only(
            templates | {boot_spec.template for boot_spec in boot_specs},
            {boot_spec.platform for boot_spec in boot_specs},
        )
        vmms = {box.machine.vm.compatibility for box in registry if box.machine}
        vmms.update(manifest.origin.compatibility for manifest in manifests)
        # A bucket may have snapshots of 0.1.0, which bring no VMM and are not listed here.
        folders += driver.retire_vmms(vmms, keep_inherited=archive.shared)
    for folder in folders:
        await remove_folder(folder)
