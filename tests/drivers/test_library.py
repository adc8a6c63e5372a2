"""The kept copies of VMMs, without running one."""

import shutil

import pytest

from sandmesh_common.compatibility import Compatibility, name_processor, obstacle_to_restore
from sandmesh_worker.documents import DamagedError
from sandmesh_worker.drivers.library import MANIFEST, MachineDefinition, VmmFiles, VmmLibrary

MACHINE = MachineDefinition(revision=2)
CURRENT = f"firecracker-1.18.0/machine-2/Amd-25-1/sha256:{'a' * 64}"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "program").write_bytes(b"one")
    return VmmFiles("firecracker", "1.17.0-dev", {"firecracker": tmp_path / "program"})


def test_a_copy_outlives_its_source_and_its_worker(tmp_path, files):
    digest = VmmLibrary(tmp_path / "vmms").add(files, MACHINE).manifest.digest
    (tmp_path / "program").write_bytes(b"other")
    library = VmmLibrary(tmp_path / "vmms")
    assert library.add(files, MACHINE).manifest.digest != digest
    kept = library.find(digest)
    assert kept.paths["firecracker"].read_bytes() == b"one"
    assert str(kept.compatibility("cpu")) == f"firecracker-1.17.0/machine-2/cpu/{digest}"


def test_another_machine_is_another_vmm_and_shares_its_files(tmp_path, files):
    library = VmmLibrary(tmp_path / "vmms")
    one, other = (library.add(files, MachineDefinition(revision=n)) for n in (1, 2))
    assert one.paths["firecracker"].samefile(other.paths["firecracker"])
    (folder,) = library.retire_all_but([other.manifest.digest])
    shutil.rmtree(folder)
    assert VmmLibrary(tmp_path / "vmms").listed() == [other]


@pytest.mark.parametrize("name", ["firecracker", MANIFEST])
def test_a_damaged_copy_is_never_run_and_is_repaired_from_its_source(tmp_path, files, name):
    kept = VmmLibrary(tmp_path / "vmms").add(files, MACHINE)
    (kept.folder / name).write_bytes(b"two")
    library = VmmLibrary(tmp_path / "vmms")
    assert library.find(kept.manifest.digest) is None
    assert library.add(files, MACHINE) == kept == library.find(kept.manifest.digest)


def test_a_download_is_kept_only_if_it_has_its_digest(tmp_path, files):
    kept = VmmLibrary(tmp_path / "theirs").add(files, MACHINE)
    library, digest = VmmLibrary(tmp_path / "ours"), kept.manifest.digest
    download = shutil.copytree(kept.folder, tmp_path / "download")
    (download / "firecracker").write_bytes(b"other")
    for wanted, folder in ((digest, download), ("sha256:0", kept.folder), (digest, tmp_path)):
        with pytest.raises(DamagedError):
            library.take_in(wanted, folder)
    assert library.listed() == []
    library.take_in(digest, kept.folder)
    assert library.find(digest).paths["firecracker"].read_bytes() == b"one"


@pytest.mark.parametrize(
    "change",
    [
        {"files": {"../lib/libc.so.6": "0"}},
        {"files": {"_inherited": "0"}},
        {"machine": MACHINE.model_copy(update={"options": (("-netdev", "user"),)})},
    ],
)
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_a_manifest_can_name_no_other_place_and_no_back_end(tmp_path, files, change):
    kept = VmmLibrary(tmp_path / "theirs").add(files, MACHINE)
    forged = kept.manifest.model_copy(update=change)
    forged.write(kept.folder / MANIFEST)
    with pytest.raises(DamagedError, match="not well formed"):
        VmmLibrary(tmp_path / "ours").take_in(forged.digest, kept.folder)


@pytest.mark.parametrize(
    ("saved", "obstacle"),
    [
        (f"firecracker-1.12.1/machine-7/Amd-25-1/sha256:{'b' * 64}", None),
        ("firecracker-1.17.0/Amd-25-1", None),
        ("firecracker-1.15.1/Amd-25-1", "lacks that one"),
        ("firecracker-1.17.0/Intel-6-85", "Intel-6-85 processor"),
        ("qemu-7.2/machine-3/tsc-2600mhz", "driver is firecracker"),
        ("nonsense", "runs only"),
    ],
)
def test_a_worker_restores_any_vmm_that_it_can_get_for_its_own_processor(saved, obstacle):
    found = obstacle_to_restore(saved, CURRENT, ["firecracker-1.17.0/machine-1"])
    assert obstacle in found if obstacle else found is None


def test_a_processor_needs_every_instruction_set_of_the_one_that_saved():
    def on(*flags):
        return CURRENT.replace("Amd-25-1", name_processor("Amd-25-1", ["avx2", *flags]))

    assert "may use rdseed, avx512f," in obstacle_to_restore(on("avx512f", "rdseed"), on(), [])
    assert obstacle_to_restore(on("ibrs"), on("rdseed"), []) is None
    first = "firecracker-1.17.0/machine-1"
    assert obstacle_to_restore("firecracker-1.17.0/Amd-25-1", on(), [first]) is None


def test_a_worker_of_the_first_release_restores_only_its_own():
    old = "firecracker-1.18.0/Amd-25-1"
    assert obstacle_to_restore(old, old, []) is None
    assert "runs only" in obstacle_to_restore(CURRENT, old, [])
    assert str(Compatibility.parse(CURRENT)) == CURRENT
