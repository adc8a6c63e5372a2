"""Documents as release 0.1.0 wrote them. Their keys are also what their digests cover."""

import json

import pytest

from sandmesh_worker.storage.boot_snapshots import BootSnapshotManifest
from sandmesh_worker.storage.manifest import Manifest
from sandmesh_worker.storage.records import SandboxRecord

RELEASED = {
    SandboxRecord: (
        '{"checksum":"sha256:e56e0a8264288bf8551f926bbbbfb4b22d847ac45084b4d674016008e4ce3131'
        '","content":{"env":{},"failure":"","generation":0,"has_disk":false,"has_run":false,"'
        'housing":{"base_id":"b","build":{"platform":{"agent":"a","initramfs":"i","kernel":"k'
        '"},"shape":{"disk_mib":3,"memory_mib":2,"vcpus":1},"template":"t"},"slot":1,"snapsho'
        't_id":null,"vm_id":"v"},"id":"s","placeholders":{},"sequence":0,"snapshot_key":"","s'
        'tate":"pending","suspended_in":null,"template":""},"format":1}'
    ),
    BootSnapshotManifest: (
        '{"checksum":"sha256:d48658ce2bf3c70959d5bf9365d9fb6719def630560cf54f2e64c7ccddfa25d9'
        '","content":{"build":{"platform":{"agent":"a","initramfs":"i","kernel":"k"},"shape":'
        '{"disk_mib":3,"memory_mib":2,"vcpus":1},"template":"t"},"checksums":{},"compatibilit'
        'y":"c","id":"b"},"format":1}'
    ),
    Manifest: (
        '{"checksum":"sha256:9f20798447f7353799d8988159567c7aaf8a0ad56a195376dabe5a136a515d7c'
        '","content":{"base_digest":"g","base_id":"b","build":{"platform":{"agent":"a","initr'
        'amfs":"i","kernel":"k"},"shape":{"disk_mib":3,"memory_mib":2,"vcpus":1},"template":"'
        't"},"create_time":1.0,"device_bytes":7,"id":"n","origin":{"compatibility":"c","drive'
        'r":"d","driver_version":"1","host":"h"},"parts":{},"sandbox_id":"s"},"format":1}'
    ),
}


def test_a_released_manifest_of_a_snapshot_is_read_whole():
    stored = json.loads(RELEASED[Manifest])["content"]
    assert Manifest.decode(RELEASED[Manifest].encode()).content().items() >= stored.items()


@pytest.mark.parametrize("kind", [SandboxRecord, BootSnapshotManifest])
def test_a_released_document_is_read_and_written_back_unchanged(kind):
    stored = RELEASED[kind].encode()
    assert kind.decode(stored).encode() == stored
