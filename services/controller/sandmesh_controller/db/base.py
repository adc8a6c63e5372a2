"""What all tables share. Times are seconds since the epoch, and a `sealed_` column is encrypted."""

from enum import StrEnum
from typing import Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, MappedAsDataclass

from sandmesh_common.database import stored_bytes
from sandmesh_common.encrypted_columns import root_table

Labels = dict[str, str]


class Base(MappedAsDataclass, DeclarativeBase, kw_only=True, eq=False):
    """The base class of every table of the controller."""

    type_annotation_map: ClassVar[dict[Any, Any]] = {
        int: sa.BigInteger,
        float: sa.Double,
        Labels: sa.JSON,
        list[str]: sa.JSON,
        dict[str, int]: sa.JSON(none_as_null=True),
        # Plain text, so that a new member needs no migration.
        StrEnum: sa.Enum(StrEnum, native_enum=False, length=32),
    }


root_table(Base.metadata)
stored_bytes.table(Base.metadata)
