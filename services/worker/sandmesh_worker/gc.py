"""Removes the images, boot snapshots, templates, kernels and VMMs that nothing needs any more."""

import time
from collections.abc import Collection, Iterable

from sandmesh_worker import limits
from sandmesh_worker.blocking import remove_folder
from sandmesh_worker.sandbox.node import Node
from sandmesh_worker.sandbox.registry import Roster
from sandmesh_worker.snapshots.shared_archive import SharedArchive
from sandmesh_worker.storage.assets import Build
from sandmesh_worker.storage.boot_snapshots import Base


def unwanted_bases(
    unreferenced: Iterable[Base], useful: Collection[str], default: Build, now: float
) -> set[str]:
    """Of the bases that no VM or snapshot needs, those that no create is likely to either."""
    unwanted, spare = set(), []
    for base in unreferenced:
        if base.manifest.id not in useful:
            unwanted.add(base.manifest.id)
        elif base.manifest.build != default:
            spare.append(base)
    spare.sort(key=lambda base: base.last_used, reverse=True)
    surplus = spare[limits.MAX_SPARE_BASES :]
    return unwanted | {b.manifest.id for b in surplus if now - b.last_used > limits.RECENT_SECONDS}


async def collect(
    node: Node,
    roster: Roster,
    default: Build,
    wanted_templates: Collection[str],
    needed_templates: Collection[str] = (),
) -> None:
    """The controller may yet ask for the wanted templates, and builds are using the needed."""
    # Decided without an await, so that no start can take up something that is about to go.
    roster.forget_old_tombstones()
    housings = [sandbox.record.housing for sandbox in roster if sandbox.record.housing]
    used = {housing.snapshot_id for housing in housings} | {box.reading for box in roster}
    in_use, archive = set(filter(None, used)), node.archive
    templates = {default.template, *needed_templates}
    if isinstance(archive, SharedArchive):
        templates.update(box.record.template for box in roster if box.record.has_disk)
        short = node.room.spare_disk_mib() <= 0
        templates, folders = archive.trim(
            in_use, housings, templates, wanted_templates, disk_is_short=short
        )
        known = not archive.fetching
    else:
        templates.update(wanted_templates, (box.record.template for box in roster))
        suspended = {box.record.suspended_in.id for box in roster if box.record.suspended_in}
        # A manifest that cannot be read or found may name anything, and may yet be repaired.
        folders, known = [], all(map(archive.manifests.get, {*archive.manifests, *suspended}))
    folders += node.images.retire_unpacked(in_use, archive.manifests)

    manifests = [manifest for manifest in archive.manifests.values() if manifest]
    if known and not any(sandbox.status.starting for sandbox in roster):
        library, driver = node.images.bases, node.launcher.driver
        referenced = {each.base_id for each in housings} | {each.base_id for each in manifests}
        useful = {
            base_id
            for base_id, base in library.bases.items()
            if base.serves_creates(driver.boot_key)
            and base.manifest.build.platform == node.platform
            and base.manifest.build.template in templates
        }
        unreferenced = [base for key, base in library.bases.items() if key not in referenced]
        folders += library.retire(unwanted_bases(unreferenced, useful, default, time.monotonic()))
        builds = [default, *(each.build for each in housings), *(each.build for each in manifests)]
        node.launcher.assets.keep_only(
            templates | {build.template for build in builds}, {build.platform for build in builds}
        )
        vmms = {box.machine.vm.compatibility for box in roster if box.machine}
        vmms.update(manifest.origin.compatibility for manifest in manifests)
        # A bucket may have snapshots of 0.1.0, which bring no VMM and are not listed here.
        folders += driver.retire_vmms(vmms, keep_inherited=archive.shared)
    for folder in folders:
        await remove_folder(folder)
