"""Authorizes each HTTP request for a sandbox's port, and redeems preview tickets.

Envoy asks here before it forwards a request.
"""

import time
from collections.abc import Mapping
from urllib.parse import parse_qsl

from sandmesh.v1.permissions_pb2 import SESSION_KIND_PORT, Permission
from sandmesh_common.e2b_hosts import SANDBOX_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.internal.v1.previews_pb2 import SandboxPort
from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_gateway import limits
from sandmesh_gateway.auth import callers
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.methods import Plane
from sandmesh_gateway.ports import browsers, pages
from sandmesh_gateway.ports.previews import Preview, Previews
from sandmesh_gateway.ports.sites import Sites
from sandmesh_gateway.ports.tunnels import Exposure, Grant, Tunnels
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER, Admission

# Envoy puts one of these before the path of the request that it asks about, or passes on.
PORT_PREFIX = "/port/"
CHECK_PREFIX = f"{PORT_PREFIX}check"
OPEN_PREFIX = f"{PORT_PREFIX}open"
# For a client whose `Authorization` is meant for the guest's server.
TOKEN_HEADER = "sandmesh-authorization"
# Envoy moves the preview cookies here from `Cookie`, so that the guest gets only its own.
COOKIE_HEADER = "sandmesh-preview-cookies"
# Headers of our answer to a check. Envoy reads them, and does not forward them.
TUNNEL_HEADER = "sandmesh-tunnel"
EXPOSURE_HEADER = "sandmesh-exposure"

_PERMISSION = Permission(session=SESSION_KIND_PORT)
_CONNECT_PORT = "/sandmesh.v1.PortSessionService/ConnectPort"


class PortAuthorizer:
    """Checks an API client's attachment token, a preview visitor's cookie, or a traffic token."""

    def __init__(
        self,
        settings: GatewaySettings,
        previews: Previews,
        tunnels: Tunnels,
        admission: Admission,
        rate_limiter: RateLimiter,
    ) -> None:
        self._site, self._e2b_site = Sites.of(settings)
        self._allows_public_ports = settings.e2b_public_ports
        self._previews = previews
        self._tunnels = tunnels
        self._admission = admission
        self._rate_limiter = rate_limiter

    async def handle(self, method: str, target: str, headers: Mapping[str, str]) -> Reply:
        host = headers.get("host", "")
        label = self._site.label_of(host)
        e2b_target = self._e2b_site.target_of(host) if self._e2b_site else None
        path = target.removeprefix(CHECK_PREFIX)
        try:
            if e2b_target:
                return await self._authorize_e2b_visitor(*e2b_target, headers)
            if label is None:
                return await self._authorize_api_client(path, headers)
            if target.startswith(OPEN_PREFIX):
                return await self._open_link(label, method, target.partition("?")[2], headers)
            return await self._authorize_visitor(label, path, headers)
        except ServiceError as error:
            return pages.error_reply(error, for_browser=bool(label or e2b_target))

    async def _authorize_api_client(self, path: str, headers: Mapping[str, str]) -> Reply:
        authorization = headers.get(TOKEN_HEADER) or headers.get("authorization", "")
        caller = await self._admission.authenticate(authorization, headers.get(ADDRESS_HEADER, ""))
        self._rate_limiter.take(f"{Plane.DATA}/{caller.identity.credential_id}", time.monotonic())
        callers.authorize(_PERMISSION, caller)
        assert isinstance(caller.identity, Attachment)
        if not path.startswith(f"/v1/sessions/{caller.identity.session_id}/"):
            raise ServiceError(
                Reason.PERMISSION_DENIED, "the token is for another session", field="session_id"
            )
        self._charge(Plane.DATA, caller)
        return self._allow(Grant(caller, Exposure.API), headers)

    async def _authorize_visitor(self, label: str, path: str, headers: Mapping[str, str]) -> Reply:
        preview = await self._previews.find(label, headers.get(ADDRESS_HEADER, ""))
        origin = self._origin(headers)
        if not preview.public:
            if browsers.is_cross_origin(headers, origin):
                error = ServiceError(
                    Reason.PERMISSION_DENIED,
                    "this preview is private, and another site asked for it",
                )
                return pages.error_reply(
                    error, for_browser=True, link=browsers.own_url(origin, path)
                )
            if not preview.accepts(browsers.preview_cookies(headers.get(COOKIE_HEADER, ""))):
                raise ServiceError(
                    Reason.UNAUTHENTICATED,
                    "this preview is private to the browser that first opened its link; "
                    "get a link of your own with `sandmesh preview`",
                )
        return self._admit_visitor(label, preview, headers)

    async def _authorize_e2b_visitor(
        self, sandbox_id: str, port: int, headers: Mapping[str, str]
    ) -> Reply:
        wanted = SandboxPort(
            sandbox_id=sandbox_id,
            port=port,
            traffic_token=headers.get(TRAFFIC_TOKEN_HEADER, ""),
            may_be_public=self._allows_public_ports,
        )
        preview = await self._previews.find_port(wanted, headers.get(ADDRESS_HEADER, ""))
        return self._admit_visitor(sandbox_id, preview, headers)

    def _admit_visitor(self, name: str, preview: Preview, headers: Mapping[str, str]) -> Reply:
        # Its own bucket, so that visitors cannot use up the rate of the key that made it.
        self._rate_limiter.take(f"preview/{name}", time.monotonic())
        self._charge("previews", preview.caller)
        exposure = Exposure.PUBLIC if preview.public else Exposure.PRIVATE
        return self._allow(Grant(preview.caller, exposure, preview.expire_time), headers)

    async def _open_link(
        self, label: str, method: str, query: str, headers: Mapping[str, str]
    ) -> Reply:
        """Redeems a preview link's ticket for a cookie, and redirects to the preview."""
        if method != "GET" or headers.get("sec-fetch-dest", "document") != "document":
            raise ServiceError(Reason.PERMISSION_DENIED, "open this link in a tab of its own")
        origin, address = self._origin(headers), headers.get(ADDRESS_HEADER, "")
        parameters = dict(parse_qsl(query))
        cross_origin = browsers.is_cross_origin(headers, origin)
        preview = await self._previews.find(label, address)
        cookies = browsers.preview_cookies(headers.get("cookie", ""))
        cookie = ""
        # Whoever has used the link may follow it again. Another site may not do that for them.
        if cross_origin or not preview.accepts(cookies):
            redeemed = await self._previews.redeem(label, parameters.get("ticket", ""), address)
            seconds = redeemed.expire_time.seconds - time.time()
            cookie = browsers.set_cookie(self._site, redeemed.cookie, seconds)
        url = browsers.own_url(origin, parameters.get("path", "/"))
        return pages.redirect(url, cookie, cross_origin=cross_origin)

    def _charge(self, payer: str, caller: callers.Caller) -> None:
        account = f"{payer}/{caller.identity.project_id}"
        self._admission.costs.take(account, limits.PORT_REQUEST_COST)

    def _origin(self, headers: Mapping[str, str]) -> str:
        return f"{self._site.scheme}://{headers['host'].lower()}"

    def _allow(self, grant: Grant, headers: Mapping[str, str]) -> Reply:
        """Audits the request, and tells Envoy which tunnel to use and which headers to strip."""
        self._admission.audit_log.record(
            _CONNECT_PORT,
            grant.caller,
            "OK",
            # A public preview has any number of visitors, who must not fill the log.
            address="" if grant.exposure is Exposure.PUBLIC else headers.get(ADDRESS_HEADER, ""),
            resources={"exposure": grant.exposure},
            merge_seconds=limits.AUDIT_ATTACH_SECONDS,
        )
        allowed = [
            (TUNNEL_HEADER, self._tunnels.register(grant)),
            (EXPOSURE_HEADER, grant.exposure),
        ]
        withheld = [TOKEN_HEADER, COOKIE_HEADER, TRAFFIC_TOKEN_HEADER]
        if "smx_" in headers.get(SANDBOX_TOKEN_HEADER, ""):
            withheld.append(SANDBOX_TOKEN_HEADER)
        if browsers.is_platform_credential(headers.get("authorization", "")):
            withheld.append("authorization")
        return Reply(200, b"", (*allowed, ("x-envoy-auth-headers-to-remove", ",".join(withheld))))
