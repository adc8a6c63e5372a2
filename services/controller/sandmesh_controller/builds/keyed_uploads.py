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


def make_room(tx: Transaction, project_id: str) -> None:
    """Evicts uploads until there is room for one more, as yet empty."""
    _evict(tx, project_id, limits.MAX_KEYED_UPLOADS - 1)


def grow(tx: Transaction, upload: Upload, piece_bytes: int) -> None:
    """Takes room for a piece that has arrived. A size that is only claimed evicts nothing."""
    received = storage_for(tx.settings).received(tx, upload.id)
    upload.cached_bytes = min(received + piece_bytes, upload.size_bytes)
    _evict(tx, upload.project_id, limits.MAX_KEYED_UPLOADS, spared_id=upload.id)


def _evict(tx: Transaction, project_id: str, max_count: int, spared_id: str = "") -> None:
    keyed = (Upload.project_id == project_id) & (Upload.key != "")
    totals = sa.select(sa.func.count(), sa.func.coalesce(sa.func.sum(Upload.cached_bytes), 0))
    count, size_bytes = tx.sql.execute(totals.where(keyed)).one()

    def fits() -> bool:
        return bool(count <= max_count and size_bytes <= tx.settings.template_max_mib << 20)

    if fits():
        return
    spared = in_use(tx) | {spared_id}
    oldest_first = sa.select(Upload).where(keyed).order_by(Upload.write_time, Upload.id)
    for upload in tx.sql.scalars(oldest_first).all():
        if upload.id not in spared:
            tx.sql.delete(upload)
            count, size_bytes = count - 1, size_bytes - upload.cached_bytes
            if fits():
                return
    message = "running builds use all the room for uploads with keys; wait for one to end"
    raise ServiceError(Reason.QUOTA_EXCEEDED, message)


def forget(tx: Transaction, upload_ids: Sequence[str]) -> None:
    """Deletes those that no other build is using."""
    tx.sql.execute(sa.delete(Upload).where(Upload.id.in_(set(upload_ids) - in_use(tx))))
