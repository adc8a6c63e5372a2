"""What the proxy knows of each slot: its policy, and the connections that it has open."""

import contextlib
import secrets
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import IPv4Address, IPv4Network

from sandmesh.policy import (
    WEB_PORTS,
    AddressClass,
    CompiledPolicy,
    Decision,
    Mode,
    NamePattern,
    Why,
    classify_address,
)
from sandmesh_common.internal.v1.egress_pb2 import Credential
from sandmesh_egress.proxy import limits
from sandmesh_egress.proxy.credentials import SecretHeader
from sandmesh_egress.proxy.interface import Change, Flow

_EVERYWHERE = (IPv4Network("0.0.0.0/0"),)
# No real network has these, so where an operator lists them they stand for public hosts: in a
# test, or behind a resolver that maps the internet into 198.18.0.0/15.
_AS_GOOD_AS_PUBLIC = {AddressClass.PUBLIC, AddressClass.DOCUMENTATION, AddressClass.RESERVED}


@dataclass(frozen=True, slots=True)
class Grant:
    """Something that a connection was allowed. Without a method, it is a relayed TLS stream."""

    host: str | IPv4Address
    address: IPv4Address
    method: str = ""
    path: str = ""


@dataclass(eq=False, slots=True)
class Connection:
    sandbox: "Sandbox"
    flow: Flow
    # The port that the guest dialled.
    port: int
    # The TLS name; None for plain HTTP.
    name: str | None
    # Envoy repeats it with each request, and when the connection ends.
    token: str = field(default_factory=lambda: secrets.token_hex(16))
    grants: set[Grant] = field(default_factory=set)
    # It has had more requests than `grants` holds.
    overflowed: bool = False
    secret_scopes: set[tuple[object, ...]] = field(default_factory=set)
    open_streams: int = 0
    requests: int = 0
    # Its name was denied and logged already; it is open only so that a 403 can say why.
    denial_logged: bool = False

    def remember(self, grant: Grant) -> None:
        if grant in self.grants:
            return
        if (
            len(self.grants) >= limits.MAX_REMEMBERED_REQUESTS
            or len(grant.path) > limits.MAX_REMEMBERED_PATH_CHARACTERS
        ):
            self.overflowed = True
        else:
            self.grants.add(grant)


class Sandbox:
    def __init__(self, sandbox_id: str, source: str, requests_per_second: int) -> None:
        self.id = sandbox_id
        self.source = source
        self.policy = CompiledPolicy()
        self.secrets: tuple[SecretHeader, ...] = ()
        self.port_by_listener: dict[int, int] = {}
        self.connections: dict[Flow, Connection] = {}
        self.open_streams = 0
        self._rate = requests_per_second
        self._allowance = self._burst = float(requests_per_second * limits.REQUEST_BURST_SECONDS)
        self._refilled = time.monotonic()

    def admit_request(self) -> bool:
        now = time.monotonic()
        self._allowance = min(self._burst, self._allowance + (now - self._refilled) * self._rate)
        self._refilled = now
        if self._allowance < 1 or self.open_streams >= limits.MAX_OPEN_STREAMS_PER_SANDBOX:
            return False
        self._allowance -= 1
        return True

    @contextlib.contextmanager
    def metered(self) -> Iterator[None]:
        """Counts work that takes longer than a request's due as further requests."""
        started = time.thread_time()
        yield
        worth = (time.thread_time() - started) * self._rate / limits.JUDGING_SHARE
        self._allowance -= max(worth - 1, 0)


class Sandboxes:
    def __init__(self, listener_ports: range, requests_per_second: int) -> None:
        self._listener_ports = listener_ports
        self._requests_per_second = requests_per_second
        self._by_source: dict[str, Sandbox] = {}
        self._by_token: dict[str, Connection] = {}

    def enforce(
        self,
        source: str,
        sandbox_id: str,
        policy: CompiledPolicy,
        credentials: Sequence[Credential],
    ) -> Change:
        headers = tuple(map(SecretHeader.from_credential, credentials))
        revoked: list[Flow] = []
        sandbox = self._by_source.get(source)
        if sandbox is None or sandbox.id != sandbox_id:
            revoked += self.release(source)
            sandbox = Sandbox(sandbox_id, source, self._requests_per_second)
            self._by_source[source] = sandbox
        redirects = assign_listeners(
            policy.proxied_ports,
            self._listener_ports,
            {port: listener for listener, port in sandbox.port_by_listener.items()},
        )
        review = _Review(sandbox.policy, policy, headers)
        for connection in list(sandbox.connections.values()):
            if review.revokes(connection):
                revoked.append(connection.flow)
                self.close(connection)
        sandbox.policy, sandbox.secrets = policy, headers
        sandbox.port_by_listener = {listener: port for port, listener in redirects.items()}
        return Change(redirects, revoked)

    def release(self, source: str) -> list[Flow]:
        sandbox = self._by_source.pop(source, None)
        connections = list(sandbox.connections.values()) if sandbox else []
        for connection in connections:
            self.close(connection)
        return [connection.flow for connection in connections]

    def open(self, flow: Flow, name: str | None) -> Connection | None:
        """None unless the flow is a slot's, on a listener that the slot was given."""
        sandbox = self._by_source.get(flow.source)
        if sandbox is None or flow.listener_port not in sandbox.port_by_listener:
            return None
        if ended := sandbox.connections.get(flow):
            self.close(ended)
        if len(sandbox.connections) >= limits.MAX_CONNECTIONS_PER_SANDBOX:
            return None
        connection = Connection(sandbox, flow, sandbox.port_by_listener[flow.listener_port], name)
        sandbox.connections[flow] = self._by_token[connection.token] = connection
        return connection

    def find(self, token: str) -> Connection | None:
        return self._by_token.get(token)

    def count_stream(self, connection: Connection, change: int) -> None:
        # Clamped, because a stream that is reset during its decision never reports its end.
        count = max(0, min(connection.open_streams + change, limits.MAX_STREAMS_PER_CONNECTION))
        connection.sandbox.open_streams += count - connection.open_streams
        connection.open_streams = count

    def close(self, connection: Connection) -> None:
        if self._by_token.pop(connection.token, None):
            self.count_stream(connection, -connection.open_streams)
            del connection.sandbox.connections[connection.flow]

    def close_all(self) -> None:
        for connection in list(self._by_token.values()):
            self.close(connection)


def assign_listeners(
    ports: Iterable[int], listeners: range, previous: Mapping[int, int]
) -> dict[int, int]:
    """A listener for each port. Ports keep theirs, and one just given up is reused last."""
    assigned = dict(zip(sorted(WEB_PORTS), listeners, strict=False))
    assigned |= {port: previous[port] for port in ports if port in previous}
    free = sorted(
        set(listeners) - set(assigned.values()), key=lambda n: (n in previous.values(), n)
    )
    # An operator's denies can add ports beyond the listeners. Those stay closed.
    return assigned | dict(zip(sorted(set(ports) - set(assigned)), free, strict=False))


def refuse_pin(
    policy: CompiledPolicy, decision: Decision, address: IPv4Address, port: int
) -> Decision | None:
    """Why an address that the node has vetted is still closed to what `decision` allowed."""
    if (
        decision.reason is Why.ALLOWED_PUBLIC
        and classify_address(address) not in _AS_GOOD_AS_PUBLIC
    ):
        return Decision(False, Why.NON_PUBLIC_ADDRESS)
    return policy.refuse_address(address, port, private_ranges=_EVERYWHERE)


class _Review:
    """Finds the connections that one change revokes, with a bounded amount of work."""

    def __init__(
        self, old: CompiledPolicy, new: CompiledPolicy, headers: Sequence[SecretHeader]
    ) -> None:
        self._old, self._new = old, new
        self._scopes = {header.scope for header in headers}
        self._judgments_left = limits.MAX_REJUDGED_REQUESTS

    def revokes(self, connection: Connection) -> bool:
        """Whether the connection may be carrying something that the new policy does not allow."""
        if connection.port not in self._new.proxied_ports:
            return True
        if not connection.secret_scopes <= self._scopes:
            return True
        unjudged = connection.overflowed
        for grant in connection.grants:
            if grant.method and not self._judgments_left:
                unjudged = True
            elif not self._allows(connection, grant):
                return True
        return unjudged and self._may_be_narrower(connection.name)

    def _allows(self, connection: Connection, grant: Grant) -> bool:
        port, tls = connection.port, connection.name is not None
        if grant.method:
            self._judgments_left -= 1
            decision = self._new.decide_request(grant.host, port, grant.method, grant.path, tls=tls)
        else:
            decision = self._new.decide_tls(str(grant.host), port)
            if decision.mode is not Mode.PASSTHROUGH:
                return False
        return decision.allowed and not refuse_pin(self._new, decision, grant.address, port)

    def _may_be_narrower(self, name: str | None) -> bool:
        """For one name, or for every name since plain HTTP can mix them."""
        if self._old.allow_public and not self._new.allow_public:
            return True
        return any(
            name is None or pattern is None or pattern.matches(name) for pattern in self._narrowed
        )

    @cached_property
    def _narrowed(self) -> set[NamePattern | None]:
        """The names of the changed rules that can take something away. None is a range."""
        old, new = set(self._old.rules), set(self._new.rules)
        removed = {rule.pattern for rule in old - new if not rule.deny}
        # A deny has no mode, and any mode but `http` can take a name from the proxy.
        return removed | {rule.pattern for rule in new - old if rule.mode is not Mode.HTTP}
