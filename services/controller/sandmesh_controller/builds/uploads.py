"""Build contexts and image archives, held until their build ends."""

import sqlalchemy as sa

from sandmesh.v1 import templates_pb2
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id, new_id
from sandmesh_controller.builds import keyed_uploads
from sandmesh_controller.builds.upload_storage import storage_for
from sandmesh_controller.db.template_models import Upload
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.scheduling import quotas
from sandmesh_controller.templates import limits


def create(tx: Transaction, project_id: str, size_bytes: int, key: str) -> templates_pb2.Upload:
    fields.check_range(size_bytes, 1, tx.settings.template_max_mib << 20, "size_bytes")
    quotas.admit_upload(tx, project_id)
    if key:
        keyed_uploads.check_key(key, "key")
        keyed_uploads.make_room(tx, project_id)
    storage_for(tx.settings).require_free_space(size_bytes)
    upload = Upload(
        id=new_id("upl"), project_id=project_id, size_bytes=size_bytes, write_time=tx.now, key=key
    )
    tx.sql.add(upload)
    return view(upload, 0)


def view(upload: Upload, received_bytes: int) -> templates_pb2.Upload:
    return templates_pb2.Upload(
        id=upload.id, size_bytes=upload.size_bytes, received_bytes=received_bytes, key=upload.key
    )


def find(tx: Transaction, project_id: str, upload_id: str, field: str) -> Upload:
    """Loads an upload of the project. Raises if there is none, or a build is using it."""
    upload = tx.sql.get(Upload, upload_id) if is_id(upload_id, "upl") else None
    if upload is None or upload.project_id != project_id:
        raise access.not_found("upload", upload_id, field)
    if upload.taken:
        raise _in_use(upload_id, field)
    return upload


def delete(tx: Transaction, project_id: str, upload_id: str) -> None:
    upload = find(tx, project_id, upload_id, "upload_id")
    if upload.key and upload_id in keyed_uploads.in_use(tx):
        raise _in_use(upload_id, "upload_id")
    tx.sql.delete(upload)


def take(tx: Transaction, project_id: str, upload_id: str, field: str) -> None:
    """Gives an upload to a build. Raises unless all of its bytes have arrived."""
    upload = find(tx, project_id, upload_id, field)
    if upload.key:
        raise fields.invalid(field, "has a key, so give that in context_keys")
    received = storage_for(tx.settings).received(tx, upload_id)
    if received != upload.size_bytes:
        raise fields.invalid(field, f"has only {received} of its {upload.size_bytes} bytes")
    upload.taken = True


def forget_stale(tx: Transaction) -> None:
    """Deletes the uploads that no build has taken and that nobody still writes."""
    stale = (Upload.write_time < tx.now - limits.UPLOAD_SECONDS) & ~Upload.taken
    tx.sql.execute(sa.delete(Upload).where(stale, Upload.id.not_in(keyed_uploads.in_use(tx))))


def _in_use(upload_id: str, field: str) -> ServiceError:
    return ServiceError(Reason.IN_USE, f"a build is using upload {upload_id}", field=field)
