"""Opens the store that the settings choose: the worker's own folder, or a shared bucket."""

from pathlib import Path

from sandmesh_common.errors import StartupError
from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_worker.snapshots.archive import Archive
from sandmesh_worker.snapshots.memory_images import MemoryImages
from sandmesh_worker.snapshots.shared_archive import SharedArchive
from sandmesh_worker.storage.boot_snapshots import BootSnapshotLibrary
from sandmesh_worker.storage.bucket import connect
from sandmesh_worker.storage.built_templates import BuiltTemplates
from sandmesh_worker.storage.folder_store import FolderStore
from sandmesh_worker.storage.snapshots import Snapshots
from sandmesh_worker.vm.capacity import Capacity
from sandmesh_worker.vm.machine import Launcher


def open_storage(
    settings: WorkerServiceSettings,
    home: Path,
    launcher: Launcher,
    capacity: Capacity,
    worker_id: str,
) -> tuple[MemoryImages, Archive]:
    own, cache = settings.snapshot_folder or home / "snapshots", home / "cache"
    bucket, built = None, BuiltTemplates(home / "built.json")
    if settings.store_url:
        if (count := len(list(own.glob("snp_*")))) or built.builds:
            raise StartupError(
                f"SANDMESH_STORE_URL: this worker's own folder has data that the bucket would lack "
                f"(snapshots: {count}, templates: {len(built.builds)}), and nothing moves it; "
                "unset this to use that data or to delete it, or set a new SANDMESH_HOME"
            )
        bucket = connect(settings)
        bucket.check()
    snapshots = Snapshots(FolderStore(cache if bucket else own), home)
    images = MemoryImages(home / "images", launcher, BootSnapshotLibrary(home / "bases"), capacity)
    parts = snapshots, built, images, launcher, capacity
    if bucket is None:
        return images, Archive(*parts, f"folder:{worker_id}")
    return images, SharedArchive(*parts, settings, bucket, home / "downloads")
