"""Small JSON documents that carry their format's version and a checksum."""

import hashlib
import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from sandmesh_common.files import write_atomically


class DamagedError(Exception):
    """Stored bytes are not the ones that were written."""


class NewerFormatError(Exception):
    """A later release wrote this."""


def digest_of(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def _canonical(content: object) -> bytes:
    return json.dumps(content, sort_keys=True, separators=(",", ":")).encode()


class Value(BaseModel):
    """An immutable model that is stored as JSON. A field's alias is its stored key."""

    model_config = ConfigDict(
        frozen=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
        validate_by_name=True,
        serialize_by_alias=True,
    )


class Document(Value):
    """A `Value` that is a file of its own, with a format version and a checksum."""

    # Raise it with any change that an older release would misread, and go on reading the old.
    FORMAT: ClassVar[int] = 1

    @property
    def digest(self) -> str:
        return digest_of(_canonical(self.content()))

    def content(self) -> object:
        return self.model_dump(mode="json")

    def encode(self) -> bytes:
        content = self.content()
        checksum = digest_of(_canonical(content))
        return _canonical({"format": self.FORMAT, "checksum": checksum, "content": content})

    @classmethod
    def decode(cls, data: bytes) -> Self:
        try:
            envelope = json.loads(data)
            if envelope["format"] > cls.FORMAT:
                raise NewerFormatError(
                    f"it has format {envelope['format']}, and this release reads up to {cls.FORMAT}"
                )
            content = _canonical(envelope["content"])
            if envelope["checksum"] != digest_of(content):
                raise DamagedError("its checksum does not match")
            return cls.model_validate_json(content)
        except (ValueError, KeyError, TypeError) as error:
            raise DamagedError("it is not well formed") from error

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.decode(path.read_bytes())
        except NewerFormatError as error:
            raise NewerFormatError(f"{path}: {error}") from None

    def write(self, path: Path, *, durable: bool = True) -> None:
        write_atomically(path, self.encode(), durable=durable)
