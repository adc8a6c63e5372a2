"""Connections to other services."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, cast

import grpc

from sandmesh_common.certificates import chain_pem, key_pem
from sandmesh_common.errors import Reason, ServiceError, StartupError
from sandmesh_common.rpc import names
from sandmesh_common.rpc.calls import KEEPALIVE_OPTIONS, MESSAGE_OPTIONS
from sandmesh_common.rpc.identities import load_identity
from sandmesh_common.rpc.names import Peer, Service
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.telemetry.calls import with_request_ids
from sandmesh_common.tls_folder import Identity, Material

_State = grpc.ChannelConnectivity
_OPTIONS = [
    *MESSAGE_OPTIONS,
    # A restarted service must be found at once, not after gRPC's two-minute backoff.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
]
_SOCKET_OPTIONS = [*_OPTIONS, ("grpc.max_reconnect_backoff_ms", 250)]
_FLEET_OPTIONS = [
    *_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 5000),
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.service_config_disable_resolution", 1),
    # So that a worker that has left is not dialled for ever.
    ("grpc.client_idle_timeout_ms", 300_000),
]
_BEST_FIRST = (_State.READY, _State.IDLE, _State.CONNECTING, _State.TRANSIENT_FAILURE)


def connect(target: str) -> grpc.aio.Channel:
    """Opens a channel to a Unix socket."""
    return with_request_ids(grpc.aio.insecure_channel(target, options=_SOCKET_OPTIONS))


class Dialer:
    """Opens one service's channels. Whoever asks for a channel closes it."""

    def __init__(
        self, settings: TransportSettings, caller: Service, identity: Identity | None = None
    ) -> None:
        self._settings = settings
        self._caller = caller
        if settings.tls_folder:
            identity = identity or load_identity(settings, caller)
        self._identity = identity

    def service(self, callee: Service) -> grpc.aio.Channel:
        """Opens a channel to the controllers, or to the token services."""
        if self._identity is None:
            return connect(names.address(self._settings, callee=callee, caller=self._caller))
        setting = f"{callee}_address"
        if not (endpoints := getattr(self._settings, setting)):
            raise StartupError(f"SANDMESH_{setting.upper()}: a fleet needs it, as `host[:port]`")
        return _connect_in_fleet(self._identity, Peer(callee), endpoints)

    def worker(self, address: str) -> grpc.aio.Channel:
        """Opens a channel to the worker that reported this address."""
        if self._identity is None:
            return connect(address)
        try:
            worker, endpoint = names.split_worker_address(address)
        except ValueError:
            raise ServiceError(Reason.UNAVAILABLE, "the worker has not joined this fleet") from None
        return _connect_in_fleet(self._identity, worker, [endpoint])


def _connect_in_fleet(own: Identity, callee: Peer, endpoints: Sequence[str]) -> grpc.aio.Channel:
    return with_request_ids(cast(grpc.aio.Channel, _FleetChannel(own, callee, endpoints)))


class _FleetChannel:
    """A channel that balances over several endpoints, and follows changes of certificate.

    gRPC balances over the addresses of one name, but takes no list of names, and cannot change a
    channel's credentials. So there is a channel for each endpoint. A new certificate brings new
    ones. The old ones serve until a new one has connected, and each closes with its last call.
    """

    def __init__(self, identity: Identity, callee: Peer, endpoints: Sequence[str]) -> None:
        self._identity = identity
        self._options = [*_FLEET_OPTIONS, ("grpc.ssl_target_name_override", callee.name)]
        self._endpoints = endpoints
        self._material: Material | None = None
        self._channels: list[grpc.aio.Channel] = []
        self._earlier: list[grpc.aio.Channel] = []
        self._open_calls: Counter[grpc.aio.Channel] = Counter()
        self._closing: set[asyncio.Task[None]] = set()
        self._closed = False
        self._round_robin = 0

    def unary_unary(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._method(lambda channel: channel.unary_unary(*method, **codecs))

    def unary_stream(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._method(lambda channel: channel.unary_stream(*method, **codecs))

    def stream_unary(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._method(lambda channel: channel.stream_unary(*method, **codecs))

    def stream_stream(self, *method: Any, **codecs: Any) -> Callable[..., Any]:
        return self._method(lambda channel: channel.stream_stream(*method, **codecs))

    def get_state(self, try_to_connect: bool = False) -> grpc.ChannelConnectivity:
        return self._best()[0]

    async def close(self) -> None:
        self._closed = True
        channels = {*self._channels, *self._earlier, *self._open_calls}
        await asyncio.gather(*(channel.close() for channel in channels), *self._closing)

    def _method(self, bind: Callable[[grpc.aio.Channel], Any]) -> Callable[..., Any]:
        def invoke(*request: Any, **options: Any) -> Any:
            _, candidates = self._best()
            self._round_robin += 1
            channel = candidates[self._round_robin % len(candidates)]
            call = bind(channel)(*request, **options)
            self._open_calls[channel] += 1
            call.add_done_callback(lambda _: self._note_end(channel))
            return call

        return invoke

    def _best(self) -> tuple[grpc.ChannelConnectivity, list[grpc.aio.Channel]]:
        if self._closed:
            raise grpc.aio.UsageError("the channel is closed")
        if (material := self._identity.current) is not self._material:
            self._reopen(material)
        states = {channel: channel.get_state(try_to_connect=True) for channel in self._channels}
        best = min(states.values(), key=_BEST_FIRST.index)
        if self._earlier:
            connected = [each for each in self._earlier if each.get_state() is _State.READY]
            if connected and best is not _State.READY:
                return _State.READY, connected
            self._retire_earlier()
        return best, [channel for channel, state in states.items() if state is best]

    def _reopen(self, material: Material) -> None:
        credentials = grpc.ssl_channel_credentials(
            chain_pem(material.roots), key_pem(material.key), chain_pem(material.chain)
        )
        self._earlier += self._channels
        self._material = material
        self._channels = [
            # With its scheme, so that a host named `unix` or `vsock` is still a host.
            grpc.aio.secure_channel(f"dns:///{endpoint}", credentials, self._options)
            for endpoint in self._endpoints
        ]

    def _retire_earlier(self) -> None:
        earlier, self._earlier = self._earlier, []
        for channel in earlier:
            self._close_if_unused(channel)

    def _note_end(self, channel: grpc.aio.Channel) -> None:
        self._open_calls[channel] -= 1
        self._close_if_unused(channel)

    def _close_if_unused(self, channel: grpc.aio.Channel) -> None:
        in_use = self._open_calls[channel] or channel in self._channels or channel in self._earlier
        if not (self._closed or in_use):
            del self._open_calls[channel]
            task = asyncio.create_task(channel.close())
            self._closing.add(task)
            task.add_done_callback(self._closing.discard)
