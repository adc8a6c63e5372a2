"""What the API shows of builds: reserved, running and ended. It outlasts their operations."""

from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh.v1.sandboxes_pb2 import Resources
from sandmesh.v1.templates_pb2 import Build, Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.template_models import BuildRecord
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.templates import limits, names
from sandmesh_controller.templates.built_in import NO_PROJECT


def put(
    tx: Transaction,
    project_id: str,
    build_id: str,
    state: Build.State.ValueType,
    given_names: Sequence[str],
    resources: Resources,
) -> Build:
    """Records a build that is reserved, or that begins."""
    build = Build(id=build_id, state=state, names=dict.fromkeys(given_names), resources=resources)
    build.create_time.CopyFrom(views.timestamp(tx.now))
    tx.sql.merge(
        BuildRecord(
            id=build_id,
            project_id=project_id,
            stem=names.split(given_names[0])[0],
            description=build.SerializeToString(),
            update_time=tx.now,
        )
    )
    return build


def end(tx: Transaction, build_id: str, result: Template | ServiceError) -> Build | None:
    """Records a build's result. One begun before 0.7.0 has no record."""
    if (row := tx.sql.get(BuildRecord, build_id)) is None:
        return None
    build = Build.FromString(row.description)
    if isinstance(result, Template):
        build.state, build.digest = Build.STATE_SUCCEEDED, result.digest
    else:
        build.state = Build.STATE_FAILED
        build.failure.CopyFrom(result.to_status())
    build.end_time.CopyFrom(views.timestamp(tx.now))
    row.description, row.update_time = build.SerializeToString(), tx.now
    return build


def find(tx: Transaction, project_id: str, build_id: str) -> Build:
    """Loads a build of the project, or of a built-in template."""
    row = tx.sql.get(BuildRecord, build_id)
    if row is None or row.project_id not in (project_id, NO_PROJECT):
        raise access.not_found("build", build_id, "build_id")
    return Build.FromString(row.description)


def check_reserved(tx: Transaction, project_id: str, build_id: str) -> None:
    if find(tx, project_id, build_id).state != Build.STATE_RESERVED:
        message = f"build {build_id} has already begun; reserve another"
        raise ServiceError(Reason.WRONG_STATE, message, field="build_id")


def listing(tx: Transaction, project_id: str, stem: str, before: str, count: int) -> list[Build]:
    query = sa.select(BuildRecord.description).where(BuildRecord.project_id == project_id)
    if stem:
        query = query.where(BuildRecord.stem == stem)
    if before:
        query = query.where(BuildRecord.id < before)
    found = tx.sql.scalars(query.order_by(BuildRecord.id.desc()).limit(count))
    return list(map(Build.FromString, found))


def forget_old(tx: Transaction) -> None:
    oldest = tx.now - limits.BUILD_RETENTION_SECONDS
    tx.sql.execute(sa.delete(BuildRecord).where(BuildRecord.update_time < oldest))
