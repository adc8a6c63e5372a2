"""Alembic's entry point. The controller runs its migrations when it starts."""

from sandmesh_common.database import run_migrations

run_migrations()
