"""Runs Alembic migrations, on a connection that the caller has made the only writer."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import command, context
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory

from sandmesh_common.errors import StartupError


def upgrade(connection: sa.Connection, name: str, migrations: Path) -> None:
    """Migrates to the newest schema. Refuses a database that a newer release wrote."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(migrations).replace("%", "%%"))
    scripts = ScriptDirectory.from_config(config)
    current = MigrationContext.configure(connection).get_current_revision()
    if current == scripts.get_current_head():
        return
    if current and current not in {script.revision for script in scripts.walk_revisions()}:
        raise StartupError(f"{name} was written by a newer Sandmesh; upgrade this installation")
    command.upgrade(config, "head")


def run_migrations() -> None:
    """The whole of a service's `migrations/env.py`."""
    context.configure(connection=context.config.attributes["connection"], render_as_batch=True)
    with context.begin_transaction():
        context.run_migrations()


def schema_differences(connection: sa.Connection, models: sa.MetaData) -> list[object]:
    """How the migrated database differs from the models. A service's tests expect nothing."""
    migrated = MigrationContext.configure(connection, opts={"compare_type": _ignore_collation})
    return list(compare_metadata(migrated, models))


def _ignore_collation(
    migrated: object, column: object, model: object, column_type: Any, model_type: object
) -> None:
    if getattr(column_type, "collation", None) == "C":
        column_type.collation = None
