"""Settings of the object store that workers share."""

import re
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, field_validator, model_validator

from sandmesh_common.settings.base import StackSettings

_BUCKET_AND_PREFIX = re.compile(r"[a-z0-9][a-z0-9.-]{1,61}[a-z0-9](/[\w-][\w.-]*)*", re.ASCII)
_MAX_URL_LENGTH = 256


class StoreSettings(StackSettings):
    store_url: str = Field(
        "",
        description="`s3://bucket/prefix`: where workers share snapshots and templates. "
        "Without it, each keeps its own in a folder.",
    )
    store_endpoint: str = Field(
        "", description="The S3 service, as `https://host:port`. By default, Amazon's."
    )
    store_region: str = Field("us-east-1", pattern=r"^[\w-]+$", description="The bucket's region.")
    store_access_key: str = Field("", description="The id of the bucket's key.")
    store_secret_key: SecretStr | None = Field(None, description="The secret of that key.")
    store_ambient_credentials: bool = Field(
        False,
        description="In place of a key, look for credentials as Amazon's tools do: in `AWS_*` "
        "variables, in files, and at the host's metadata address.",
    )
    store_ca: Path | None = Field(
        None, description="A file of the roots that verify the S3 service, if it has a private CA."
    )
    store_cache_mib: int = Field(
        20480,
        ge=0,
        description="How much of the store a worker keeps on its disk, besides what its VMs need.",
    )

    @field_validator("store_url")
    @classmethod
    def _bucket_url(cls, url: str) -> str:
        if not url:
            return url
        scheme, _, rest = url.rstrip("/").partition("://")
        well_formed = scheme.lower() == "s3" and _BUCKET_AND_PREFIX.fullmatch(rest)
        if not well_formed or len(url) > _MAX_URL_LENGTH:
            raise ValueError("must be s3://bucket or s3://bucket/prefix")
        return f"s3://{rest}"

    @field_validator("store_endpoint")
    @classmethod
    def _service_url(cls, url: str) -> str:
        if not url:
            return url
        try:
            parts = urlsplit(url)
            plain = not (parts.path.strip("/") or parts.query or "@" in parts.netloc)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and plain:
                return f"{parts.scheme}://{parts.netloc}"
        except ValueError:
            pass
        raise ValueError("must be https://host or http://host, with at most a port")

    @field_validator("store_access_key", "store_secret_key")
    @classmethod
    def _one_word(cls, key: str | SecretStr | None) -> str | SecretStr | None:
        text = key.get_secret_value() if isinstance(key, SecretStr) else key or ""
        if not re.fullmatch(r"[!-~]*", text):
            raise ValueError("must be ASCII, without spaces or line breaks")
        return key

    @model_validator(mode="after")
    def _names_a_bucket(self) -> Self:
        # Or a worker would quietly keep snapshots where they die with it.
        if not self.store_url and (self.store_endpoint or self.store_access_key):
            raise ValueError("store_endpoint and store_access_key need store_url")
        return self


class StoreGcSettings(StackSettings):
    """The controller's part. It never calls the bucket, so it is not given the key."""

    store_sweep_seconds: float = Field(
        120, gt=0, description="How often a controller has the store searched for what is unused."
    )
