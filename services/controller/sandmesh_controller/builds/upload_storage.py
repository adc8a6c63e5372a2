"""Stores an upload's bytes until its build reads them: in a file, or in a shared database."""

import asyncio
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Protocol

import sqlalchemy as sa

from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_common.settings.services import ControllerServiceSettings
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.template_models import Upload, UploadPiece
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.templates import limits

_LAST_PIECE = (
    sa.select(UploadPiece.end_offset)
    .where(UploadPiece.upload_id == sa.bindparam("upload_id"))
    .order_by(UploadPiece.end_offset.desc())
    .limit(1)
)
_NEXT_PIECE = (
    sa.select(UploadPiece)
    .where(UploadPiece.upload_id == sa.bindparam("upload_id"))
    .where(UploadPiece.end_offset > sa.bindparam("offset"))
    .order_by(UploadPiece.end_offset)
    .limit(1)
)
_SMALL_PIECE = sa.select(UploadPiece).where(
    UploadPiece.upload_id == sa.bindparam("upload_id"),
    UploadPiece.end_offset == sa.bindparam("offset"),
    sa.func.length(UploadPiece.sealed_data) < limits.MIN_STORED_PIECE_BYTES,
)
_ORPHANS = (
    sa.select(UploadPiece.upload_id, UploadPiece.end_offset)
    .where(UploadPiece.upload_id.not_in(sa.select(Upload.id)))
    .limit(limits.PIECES_REMOVED_AT_ONCE)
)


class UploadStorage(Protocol):
    """Holds the bytes of uploads, which arrive in order and may be sent again."""

    def require_free_space(self, size_bytes: int) -> None: ...

    def received(self, tx: Transaction, upload_id: str) -> int: ...

    async def write(self, db: TransactionRunner, upload: Upload, offset: int, data: bytes) -> int:
        """Keeps the part of `data` that is new, and returns how much has arrived in all."""

    def read(self, db: TransactionRunner, upload_id: str) -> AsyncIterator[bytes]: ...

    async def remove_orphans(self, db: TransactionRunner) -> None: ...


def storage_for(settings: ControllerServiceSettings) -> UploadStorage:
    """Chooses the database when replicas share one, and otherwise a local folder."""
    return _DatabaseStorage() if settings.database_url else _FolderStorage(settings)


def lock_key_for(project_id: str) -> str:
    """The key on which a project's uploads queue, apart from its other, much smaller writes."""
    return f"uploads/{project_id}"


def _new_part(upload: Upload, received: int, offset: int, data: bytes) -> bytes:
    if not 0 <= offset <= received:
        message = f"offset must be from 0 to {received}, the end of what has arrived"
        raise ServiceError(Reason.OUT_OF_RANGE, message, field="offset")
    if offset + len(data) > upload.size_bytes:
        raise fields.too_large("data", f"ends past the upload's {upload.size_bytes} bytes")
    return data[received - offset :]


class _FolderStorage:
    """Keeps each upload as a file in the controller's state folder."""

    def __init__(self, settings: ControllerServiceSettings) -> None:
        self._path = settings.make_state_dir("controller") / "uploads"
        self._path.mkdir(mode=0o700, exist_ok=True)
        self._reserve_bytes = settings.worker_disk_reserve_mib << 20

    def require_free_space(self, size_bytes: int) -> None:
        if size_bytes > shutil.disk_usage(self._path).free - self._reserve_bytes:
            message = "the controller's disk has no room for the upload; free some space"
            raise ServiceError(Reason.DISK_FULL, message, retry_after=30)

    def received(self, tx: Transaction, upload_id: str) -> int:
        path = self._path / upload_id
        return path.stat().st_size if path.exists() else 0

    async def write(self, db: TransactionRunner, upload: Upload, offset: int, data: bytes) -> int:
        def append() -> int:
            self.require_free_space(len(data))
            descriptor = os.open(self._path / upload.id, os.O_WRONLY | os.O_CREAT, 0o600)
            with open(descriptor, "wb") as file:
                file.write(_new_part(upload, file.seek(0, os.SEEK_END), offset, data))
                file.flush()
                os.fsync(descriptor)
                if not offset:
                    sync_path(self._path)
                return file.tell()

        return await asyncio.to_thread(append)

    async def read(self, db: TransactionRunner, upload_id: str) -> AsyncIterator[bytes]:
        with (self._path / upload_id).open("rb") as file:
            while data := await asyncio.to_thread(file.read, limits.SEND_PIECE_BYTES):
                yield data

    async def remove_orphans(self, db: TransactionRunner) -> None:
        """Deletes the files that have no row.

        A row comes before its file, so a file that is listed first and has no row is garbage.
        """

        def remove(tx: Transaction, paths: list[Path]) -> None:
            for path in paths:
                if tx.sql.get(Upload, path.name) is None:
                    path.unlink(missing_ok=True)

        if paths := list(self._path.iterdir()):
            await db.read(lambda tx: remove(tx, paths))


class _DatabaseStorage:
    """Keeps each upload as sealed rows, which any replica can read."""

    def require_free_space(self, size_bytes: int) -> None:
        """Checks nothing, since the database server's disk cannot be seen from here."""

    def received(self, tx: Transaction, upload_id: str) -> int:
        return tx.sql.scalar(_LAST_PIECE, {"upload_id": upload_id}) or 0

    async def write(self, db: TransactionRunner, upload: Upload, offset: int, data: bytes) -> int:
        def append(tx: Transaction) -> int:
            received = self.received(tx, upload.id)
            if new := _new_part(upload, received, offset, data):
                last = tx.sql.scalar(_SMALL_PIECE, {"upload_id": upload.id, "offset": received})
                received += len(new)
                if last is not None:
                    new = tx.vault.open(last.sealed_data, f"{upload.id}/{last.end_offset}") + new
                    tx.sql.delete(last)
                sealed = tx.vault.seal(new, f"{upload.id}/{received}")
                tx.sql.add(
                    UploadPiece(upload_id=upload.id, end_offset=received, sealed_data=sealed)
                )
            return received

        return await db.write(append, lock_key=lock_key_for(upload.project_id))

    async def read(self, db: TransactionRunner, upload_id: str) -> AsyncIterator[bytes]:
        after = {"upload_id": upload_id, "offset": 0}
        while piece := await db.read(lambda tx: tx.sql.scalar(_NEXT_PIECE, after)):
            after["offset"] = piece.end_offset
            data = db.vault.open(piece.sealed_data, f"{upload_id}/{piece.end_offset}")
            for start in range(0, len(data), limits.SEND_PIECE_BYTES):
                yield data[start : start + limits.SEND_PIECE_BYTES]

    async def remove_orphans(self, db: TransactionRunner) -> None:
        key = sa.tuple_(UploadPiece.upload_id, UploadPiece.end_offset)
        if orphans := await db.read(lambda tx: tx.sql.execute(_ORPHANS).all()):
            remove = sa.delete(UploadPiece).where(key.in_(orphans))
            await db.write(
                lambda tx: tx.sql.connection().execute(remove).close(), lock_key="builds"
            )
