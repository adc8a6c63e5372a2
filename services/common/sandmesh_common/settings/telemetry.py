"""Settings of metrics, traces and the audit log."""

from urllib.parse import urlsplit

from pydantic import Field, field_validator

from sandmesh_common.settings.base import StackSettings
from sandmesh_common.settings.gateway import clean_listen


class TelemetrySettings(StackSettings):
    metrics_listen: str = Field(
        "",
        description="The `address:port` of `/metrics`, `/livez` and `/readyz`; none by default. "
        "Under `sandmesh up` the five services take this port and the next four.",
    )
    otlp_endpoint: str = Field(
        "", description="An OpenTelemetry collector for traces, such as `http://collector:4318`."
    )
    trace_ratio: float = Field(1, ge=0, le=1, description="The share of requests that are traced.")
    audit_days: float = Field(
        90, gt=0, allow_inf_nan=False, description="How long the audit log keeps an entry."
    )
    audit_reads: bool = Field(
        True, description="Whether the audit log keeps successful calls that only read metadata."
    )

    @field_validator("metrics_listen")
    @classmethod
    def _metrics_address(cls, listen: str) -> str:
        return listen and clean_listen(listen)

    @field_validator("otlp_endpoint")
    @classmethod
    def _collector_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if url and (parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0):
            raise ValueError("must be a URL such as http://collector:4318")
        return parts.geturl().rstrip("/").removesuffix("/v1/traces")
