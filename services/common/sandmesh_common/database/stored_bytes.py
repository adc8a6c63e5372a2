"""Counts the bytes that each project has in a database.

Triggers keep the counts, so no statement can forget them. A row counts as a fixed size, for its
small columns and its index entries, plus the lengths of its large columns.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError

# Which of a project's counts a table adds to.
RECORDS, AUDIT = "records", "audit"

_COUNT = sa.text("SELECT bytes FROM stored_bytes WHERE project_id = :project_id AND kind = :kind")
_ADD = (
    "INSERT INTO stored_bytes (project_id, kind, bytes) {}"
    " ON CONFLICT (project_id, kind) DO UPDATE SET bytes = stored_bytes.bytes + excluded.bytes"
)


def table(metadata: sa.MetaData) -> sa.Table:
    return sa.Table(
        "stored_bytes",
        metadata,
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("kind", sa.String, primary_key=True),
        sa.Column("bytes", sa.BigInteger, nullable=False),
    )


def of_project(sql: sa.Connection, project_id: str, kind: str = RECORDS) -> int:
    """The project's count. On PostgreSQL, it lacks this transaction's own changes."""
    return sql.scalar(_COUNT, {"project_id": project_id, "kind": kind}) or 0


def limit_reached(limit_bytes: int, advice: str) -> ServiceError:
    return ServiceError(
        Reason.QUOTA_EXCEEDED,
        f"the project may keep {limit_bytes >> 20} MiB in the database, and has no room for this; "
        f"{advice}, or have an operator raise SANDMESH_PROJECT_DATABASE_MIB",
    )


def count_table(
    sql: sa.Connection,
    name: str,
    row_bytes: int,
    columns: Sequence[str] = (),
    kind: str = RECORDS,
    suffix: str = "",
) -> None:
    """For a migration: counts a table's rows, and makes the triggers that go on counting.

    Name a column once more for each index that has it. On SQLite, a migration that rebuilds the
    table drops the triggers, and must make them again. To count columns that are added later,
    call it again with only those, and a `suffix` for their triggers' names.
    """
    types = {each["name"]: each["type"] for each in sa.inspect(sql).get_columns(name)}
    is_postgres = sql.dialect.name == "postgresql"

    def length(row: str, column: str) -> str:
        value = f'{row}."{column}"'
        if not is_postgres:
            return f"length(CAST({value} AS BLOB))"
        return f"octet_length({value}{'::text' * isinstance(types[column], sa.JSON)})"

    def size(row: str) -> str:
        lengths = (f"coalesce({length(row, column)}, 0)" for column in columns)
        return f"({' + '.join([str(row_bytes), *lengths])})"

    sql.exec_driver_sql(
        _ADD.format(
            f"SELECT project_id, '{kind}', sum({size(name)}) FROM {name} GROUP BY project_id"
        )
    )
    changes = {"INSERT": ("NEW", size("NEW")), "DELETE": ("OLD", f"-{size('OLD')}")}
    if columns:
        names = ", ".join(f'"{column}"' for column in dict.fromkeys(columns))
        changes[f"UPDATE OF {names}"] = ("NEW", f"{size('NEW')} - {size('OLD')}")
    for event, (row, more) in changes.items():
        trigger = f"count_{name}{suffix}_{event.split()[0].lower()}"
        add = _ADD.format(f"VALUES ({row}.project_id, '{kind}', {more})")
        when = f"FOR EACH ROW WHEN ({more} <> 0)"
        if not is_postgres:
            sql.exec_driver_sql(
                f"CREATE TRIGGER {trigger} AFTER {event} ON {name} {when} BEGIN {add}; END"
            )
            continue
        sql.exec_driver_sql(
            f"CREATE OR REPLACE FUNCTION {trigger}() RETURNS trigger LANGUAGE plpgsql"
            f" SET search_path FROM CURRENT AS $$ BEGIN {add}; RETURN NULL; END $$"
        )
        # At the commit, so that the count's lock is taken last and held briefly.
        sql.exec_driver_sql(
            f"CREATE CONSTRAINT TRIGGER {trigger} AFTER {event} ON {name}"
            f" INITIALLY DEFERRED {when} EXECUTE FUNCTION {trigger}()"
        )
