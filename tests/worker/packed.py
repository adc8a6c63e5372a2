"""Writes snapshots as releases before 0.4.0 did. `tests/upgrade` has a real release write some."""

import hashlib
import json

from sandmesh_worker.documents import digest_of
from sandmesh_worker.storage import parts, sparse
from sandmesh_worker.storage.checksums import files_of
from sandmesh_worker.storage.log_files import OPEN
from sandmesh_worker.storage.manifest import MANIFEST, OUTPUT, PARTS


def packed_objects(snapshot):
    """By name, the objects of format 1 that hold a local snapshot."""

    def records(part):
        for path in files_of(snapshot.folder, part).values():
            name = path.name.removesuffix(OPEN) if part == OUTPUT else ""
            yield from (parts.Record(name, *chunk) for chunk in sparse.read_chunks(path))

    objects = {part: b"".join(parts.packed(records(part))) for part in PARTS}
    content = snapshot.manifest().content()
    del content["data_bytes"], content["indexes"]
    content["parts"] = {
        part: {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
        for part, data in objects.items()
    }
    checksum = digest_of(json.dumps(content, sort_keys=True, separators=(",", ":")).encode())
    manifest = json.dumps({"format": 1, "checksum": checksum, "content": content})
    return objects | {MANIFEST: manifest.encode()}
