"""What `sandmesh df` says of a host whose worker has a volume."""

from sandmesh_worker.disk_use import measure_disk
from tests.volume.homes import MIB, write


def test_room_that_a_volume_has_given_back_is_not_counted_as_used(home):
    volume = home.open()
    volume.provide(600 * MIB, 0)
    volume.give_back(100 * MIB)
    (home.folder / "sandboxes/sbx_1").mkdir(parents=True)
    write(home.folder / "sandboxes/sbx_1/disk", b"x" * 20 * MIB)
    write(home.disk.folder / "film", b"x" * 30 * MIB)
    by_kind = measure_disk(home.settings, volume, {}).by_kind
    assert (by_kind["sandboxes"] // MIB, by_kind["other_files"] // MIB) == (20, 30)
    assert by_kind["worker_files"] < home.weight()
