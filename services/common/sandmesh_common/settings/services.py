"""Declares the groups of settings that each service reads.

A service loads only these, and `sandmesh up` gives an unprivileged one no others. Code takes the
narrowest class that it needs, so mypy rejects a read of a setting that its service lacks.
List groups in the same order in every class, or Python cannot merge them into `Settings`.
"""

from sandmesh_common.settings.controller import ControllerSettings
from sandmesh_common.settings.database import DatabaseSettings
from sandmesh_common.settings.drivers import DriverSettings
from sandmesh_common.settings.egress import EgressSettings
from sandmesh_common.settings.gateway import GatewaySettings, ListenerSettings
from sandmesh_common.settings.guest import GuestSettings
from sandmesh_common.settings.host import HostSettings
from sandmesh_common.settings.oidc import OidcSettings
from sandmesh_common.settings.rates import RateLimitSettings
from sandmesh_common.settings.store import StoreGcSettings, StoreSettings
from sandmesh_common.settings.telemetry import TelemetrySettings
from sandmesh_common.settings.templates import TemplateSettings
from sandmesh_common.settings.tokens import TokensSettings
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.settings.worker import DiskReserveSettings, WorkerSettings


class HostCheckSettings(HostSettings, DriverSettings, ListenerSettings, TransportSettings):
    """What decides whether a host is fit to run VMs."""


class DatabaseJobSettings(DatabaseSettings, TelemetrySettings):
    """What a job on a database reads, such as a migration."""


class GatewayServiceSettings(GatewaySettings, TransportSettings, TelemetrySettings):
    """What the gateway reads."""


class TokenServiceSettings(
    TokensSettings, OidcSettings, ListenerSettings, TransportSettings, DatabaseJobSettings
):
    """What the token service reads."""


class ControllerServiceSettings(
    ControllerSettings,
    TokensSettings,
    DiskReserveSettings,
    TemplateSettings,
    RateLimitSettings,
    StoreGcSettings,
    ListenerSettings,
    TransportSettings,
    DatabaseJobSettings,
):
    """What the controller reads."""


class WorkerServiceSettings(
    WorkerSettings,
    StoreSettings,
    GuestSettings,
    EgressSettings,
    TemplateSettings,
    RateLimitSettings,
    HostCheckSettings,
    TelemetrySettings,
):
    """What a worker reads."""


class EgressServiceSettings(EgressSettings, TransportSettings, TelemetrySettings):
    """What the egress service reads."""


class Settings(
    GatewayServiceSettings,
    TokenServiceSettings,
    ControllerServiceSettings,
    WorkerServiceSettings,
    EgressServiceSettings,
):
    """What `sandmesh up` reads: it checks all five services' settings, and hands them out."""
