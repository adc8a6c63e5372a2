"""What E2B clients are told of a sandbox's host names, and which of its ports are public."""

from sandmesh.v1.permissions_pb2 import SCOPE_EXEC
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import unsupported
from sandmesh_gateway.e2b.network import NewNetwork

# `get_host` asks no server, so only the name that it gives can say what is missing.
_NO_DOMAIN = "set-sandmesh-e2b-domain.invalid"


def domain_of(account: Account) -> str:
    """The domain that clients make a port's host from. By default they use the hosted service's."""
    site = account.credentials.settings.e2b_site
    return site.authority if site else _NO_DOMAIN


def wants_public_ports(account: Account, options: NewNetwork | None) -> bool:
    """Whether a new sandbox's ports are to be public: as on E2B, if the operator allows it."""
    options, settings = options or NewNetwork(), account.credentials.settings
    options.refuse("mask_request_host", "https_ports")
    if options.expose_localhost_ports is False:
        raise unsupported("hiding the ports that listen on localhost")
    if options.allow_public_traffic is None:
        return settings.e2b_public_ports and settings.e2b_site is not None
    if options.allow_public_traffic:
        if not settings.e2b_public_ports:
            raise _not_allowed("SANDMESH_E2B_PUBLIC_PORTS=true")
        if settings.e2b_site is None:
            raise _not_allowed("SANDMESH_E2B_DOMAIN")
        if not account.has_scope(SCOPE_EXEC):
            raise ServiceError(Reason.MISSING_SCOPE, "public ports need the `exec` scope")
    return options.allow_public_traffic


def _not_allowed(setting: str) -> ServiceError:
    message = f"this deployment has no public ports; its operator can set {setting}"
    return ServiceError(Reason.PERMISSION_DENIED, message)
