"""Uploads with keys: a project's cache of the tars that its builds' contexts are made of.

A client that finds its files' key there need not send them again. The least recently used go first.
"""

import re
from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.builds.upload_storage import storage_for
from sandmesh_controller.db.template_models import RUNNING, Build, Upload
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.templates import limits

# It becomes a folder's name in a context.
_KEY = re.compile(r"[A-Za-z0-9_-]{1,64}")


def check_key(key: str, field: str) -> None:
    if not _KEY.fullmatch(key):
        raise fields.invalid(field, "must be 1 to 64 letters, digits, '_' and '-'")


def use(tx: Transaction, project_id: str, key: str, field: str) -> Upload:
    """The newest whole upload with this key, which is then kept for longer."""
    check_key(key, field)
    same = sa.select(Upload).where(Upload.project_id == project_id, Upload.key == key)
    for upload in tx.sql.scalars(same.order_by(Upload.id.desc())).all():
        if storage_for(tx.settings).received(tx, upload.id) == upload.size_bytes:
            upload.write_time = tx.now
            return upload
    message = f"no whole upload has the key {key}; upload it"
    raise ServiceError(Reason.NOT_FOUND, message, field=field)


def in_use(tx: Transaction) -> set[str]:
    """The ids of those that running builds have as parts."""
    parts = tx.sql.scalars(sa.select(Build.part_ids).where(RUNNING))
    return {upload_id for ids in parts for upload_id in ids}


def make_room(tx: Transaction, project_id: str, size_bytes: int) -> None:
    """Evicts uploads until one more of this size fits."""
    keyed = sa.select(Upload).where(Upload.project_id == project_id, Upload.key != "")
    kept = tx.sql.scalars(keyed.order_by(Upload.write_time.desc(), Upload.id.desc())).all()
    used = in_use(tx)
    unused = [upload for upload in kept if upload.id not in used]
    count, size_bytes = len(kept) + 1, size_bytes + sum(upload.size_bytes for upload in kept)
    while count > limits.MAX_KEYED_UPLOADS or size_bytes > tx.settings.template_max_mib << 20:
        if not unused:
            message = "running builds use all the room for uploads with keys; wait for one to end"
            raise ServiceError(Reason.QUOTA_EXCEEDED, message)
        tx.sql.delete(evicted := unused.pop())
        count, size_bytes = count - 1, size_bytes - evicted.size_bytes


def forget(tx: Transaction, upload_ids: Sequence[str]) -> None:
    """Deletes those that no other build is using."""
    tx.sql.execute(sa.delete(Upload).where(Upload.id.in_(set(upload_ids) - in_use(tx))))
