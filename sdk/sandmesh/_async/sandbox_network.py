"""The part of the handle on a sandbox that reaches its ports and sets its network policy."""

import contextlib
from collections.abc import Callable, Sequence

from google.protobuf.empty_pb2 import Empty

from sandmesh import _requests, _sockets, records
from sandmesh._async import ports, runtime
from sandmesh._async.sandbox_base import SandboxBase
from sandmesh._async.session import Session
from sandmesh._convert import to_message, to_record
from sandmesh._requests import Rules, Seconds, Secrets
from sandmesh.errors import SandmeshError
from sandmesh.v1 import (
    ports_pb2,
    sandboxes_pb2,
    sessions_pb2,
)


class HasNetwork(SandboxBase):
    """The methods of a sandbox for connections into it, and out of it."""

    async def preview(
        self,
        port: int,
        *,
        public: bool = False,
        path: str | None = None,
        ttl: Seconds | None = None,
    ) -> records.Preview:
        """Creates a URL at which a browser can open the HTTP server on `port`.

        Unless it is `public`, only the first browser to open it gets access. `path` is the first
        page, `/` by default. It lasts for `ttl`: 24 hours by default, and at most.
        """
        request = to_message(
            ports_pb2.CreatePreviewRequest,
            sandbox_id=self.id,
            port=port,
            public=public,
            path=path,
            ttl=ttl,
        )
        return await self._connection.fetch(request, ports_pb2.Preview, records.Preview)

    async def previews(self) -> list[records.Preview]:
        """Returns the previews that have not ended, oldest first."""
        request = to_message(ports_pb2.ListPreviewsRequest, sandbox_id=self.id)
        reply = ports_pb2.ListPreviewsResponse
        return await self._connection.fetch_all(request, reply, records.Preview)

    async def revoke_preview(self, preview: records.Preview | str) -> None:
        """Ends a preview, given it or its `session_id`, and closes its connections."""
        session_id = preview if isinstance(preview, str) else preview.session_id
        request = to_message(sessions_pb2.DeleteSessionRequest, session_id=session_id)
        await self._connection.call(request, Empty)

    @runtime.opens
    async def connect(self, port: int) -> ports.AsyncPortConnection:
        """Opens a TCP connection to a server in the sandbox, whatever its network policy."""
        return await ports.connect(self._port_session(port))

    def forward(
        self,
        port: int,
        local_port: int = 0,
        *,
        address: str = "127.0.0.1",
        on_error: Callable[[SandmeshError], object] | None = None,
    ) -> contextlib.AbstractAsyncContextManager[int]:
        """Forwards local TCP connections to `port` while its `with` block runs.

        It listens on `address` at `local_port`, or at a free port for 0, and the block gets that
        port's number. A connection that fails is reset, and `on_error` is called with the error.
        """
        return ports.forward(self._port_session(port), address, local_port, on_error)

    def _port_session(self, port: int) -> Session:
        _sockets.check_port(port, "port")
        return self._port_sessions.setdefault(port, Session(self._connection, self.id, port=port))

    async def set_policy(
        self,
        policy: str | records.NetworkPolicy | None = None,
        *,
        allow: Sequence[str] = (),
        deny: Sequence[str] = (),
        rules: Rules = (),
        allow_public: bool = False,
        etag: str | None = None,
    ) -> None:
        """Replaces the whole network policy, with rules or by name. With neither, denies all.

        The policy is given as for `Client.create`, and `etag` is as for `update`.
        """
        message = _requests.network_policy(policy, allow, deny, rules, allow_public)
        await self._change(sandboxes_pb2.SetNetworkPolicyRequest, network_policy=message, etag=etag)

    async def allow(self, *rules: str) -> None:
        """Adds allow rules in short form, such as `db.example.com:5432`, to the network policy."""
        await self._change(sandboxes_pb2.EditNetworkPolicyRequest, allow=rules)

    async def revoke(self, *rules: str) -> None:
        """Removes allow rules, and returns once the connections that they allowed are closed."""
        await self._change(sandboxes_pb2.EditNetworkPolicyRequest, revoke=rules)

    async def set_secrets(self, secrets: Secrets, *, etag: str | None = None) -> None:
        """Replaces the secrets that the proxy adds to this sandbox's requests.

        Each is a secret's name or a `SecretAttachment`. `etag` is as for `update`.
        """
        attachments = _requests.attachments(secrets)
        await self._change(sandboxes_pb2.SetSecretsRequest, secrets=attachments, etag=etag)

    async def egress_log(
        self, *, denied_only: bool = False, after_sequence: int = 0
    ) -> records.EgressLog:
        """Returns the network policy's decisions on this sandbox's traffic, oldest first.

        `after_sequence` selects only entries with a higher `sequence`.
        """
        request = to_message(
            sandboxes_pb2.ListEgressLogRequest,
            sandbox_id=self.id,
            denied_only=denied_only,
            after_sequence=after_sequence,
        )
        log = records.EgressLog()
        for page in await self._connection.pages(request, sandboxes_pb2.ListEgressLogResponse):
            log.extend(to_record(records.EgressLogEntry, entry) for entry in page.entries)
            log.dropped = page.dropped
        return log
