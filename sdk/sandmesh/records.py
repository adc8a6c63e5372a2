"""The records that calls take and return: frozen dataclasses, with the API's field names.

An enum is its name in lower case, without its prefix. A duration is a number of seconds.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

State = Literal["pending", "running", "paused", "suspended", "failed", "deleted"]
Isolation = Literal["kvm", "emulated"]
IdleAction = Literal["none", "pause", "suspend", "delete"]
OutcomeKind = Literal["exited", "signaled", "timed_out", "out_of_memory", "lost"]
SecretFormat = Literal["bearer", "basic", "raw"]
Scope = Literal["read", "write", "exec", "policy", "templates"]
Role = Literal["viewer", "member", "admin"]


@dataclass(frozen=True)
class Chunk:
    """Bytes exactly as a process wrote them. Both streams share one range of offsets."""

    data: bytes
    stream: Literal["stdout", "stderr"]
    offset: int
    gap: int = 0
    """How many bytes just before these passed the retention limit unread."""


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it printed."""

    outcome: OutcomeKind
    exit_code: int | None
    """`None` unless the outcome is `"exited"`."""
    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether the oldest output was dropped, by the server or by `max_output_bytes`."""
    signal: int | None = None
    message: str = ""
    """Why, for `"lost"`."""

    @property
    def text(self) -> str:
        """`stdout` as UTF-8, with U+FFFD for what is not."""
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Outcome:
    """How and when a process ended."""

    kind: OutcomeKind
    exit_code: int | None
    signal: int | None
    message: str
    end_time: datetime | None


@dataclass(frozen=True)
class Terminal:
    """The size of a process's terminal."""

    rows: int
    columns: int


@dataclass(frozen=True)
class ProcessInfo:
    """A process's command and status."""

    id: str
    sandbox_id: str
    argv: Sequence[str]
    cwd: str
    user: str
    timeout: float | None
    stdin: bool
    terminal: Terminal | None
    pid: int
    start_time: datetime | None
    outcome: Outcome | None
    """`None` while it runs."""
    output_size: int


@dataclass(frozen=True)
class Rule:
    """A network rule in full form. Give `host` or `cidr`."""

    host: str | None = None
    cidr: str | None = None
    ports: Sequence[int] = ()
    methods: Sequence[str] = ()
    path_prefix: str = ""
    action: Literal["allow", "deny"] | None = "allow"
    mode: Literal["http", "passthrough", "direct"] | None = None
    protocol: Literal["tcp", "udp"] | None = None
    guarantee: Literal["every_request", "tls_name", "address_and_port"] | None = None
    """Set by the server."""
    text: str = ""
    """Set by the server: the rule as the egress log names it."""


@dataclass(frozen=True)
class NetworkPolicy:
    """What a sandbox may reach: its own rules, or the `name` of a policy that it follows."""

    name: str = ""
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    allow_public: bool = False
    effective_rules: Sequence[Rule] = ()
    """Set by the server: every rule in full form, with its guarantee."""


@dataclass(frozen=True)
class Policy:
    """A named network policy, which sandboxes can follow."""

    name: str
    description: str
    network_policy: NetworkPolicy
    create_time: datetime
    update_time: datetime
    etag: str


@dataclass(frozen=True)
class SecretAttachment:
    """Has the proxy add the secret named `secret` to a sandbox's requests.

    `placeholder_env` names a variable that gets a placeholder, for clients that demand a key.
    `methods` and `path_prefix` narrow the requests, as in a `Rule`.
    """

    secret: str
    placeholder_env: str = ""
    methods: Sequence[str] = ()
    path_prefix: str = ""


@dataclass(frozen=True)
class Secret:
    """A credential that the proxy adds to requests, without its value."""

    name: str
    hosts: Sequence[str]
    header: str
    format: SecretFormat
    username: str
    version: int
    create_time: datetime
    update_time: datetime


@dataclass(frozen=True)
class Preview:
    """A URL at which a browser can open a sandbox's port."""

    session_id: str
    sandbox_id: str
    port: int
    url: str = field(repr=False)
    """What to open. A private preview's has its ticket only when it is made."""
    origin: str
    public: bool
    expire_time: datetime


@dataclass(frozen=True)
class EgressLogEntry:
    """A decision of the network policy. It stands for `count` identical ones."""

    sequence: int
    time: datetime
    kind: Literal["dns", "http", "tls", "tcp", "udp", "other"]
    allowed: bool
    host: str
    port: int
    method: str
    path: str
    rule: str
    reason: str
    count: int


class EgressLog(list[EgressLogEntry]):
    """A list of decisions, oldest first."""

    dropped = 0
    """How many entries the log's bound has dropped."""


@dataclass(frozen=True)
class Resources:
    """A VM's shape: its vCPUs, memory and writable disk."""

    vcpus: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True)
class RateLimits:
    """How fast a guest may use its host's disk and network.

    `None` is no limit, which only a VM that a worker of 0.1.0 started has.
    """

    disk_mib_per_second: int | None = None
    disk_operations_per_second: int | None = None
    network_mib_per_second: int | None = None


@dataclass(frozen=True)
class Lifecycle:
    """A sandbox's timers: for idleness, expiry and running time."""

    idle_timeout: float | None
    idle_action: IdleAction
    wake_on_use: bool
    expire_time: datetime | None
    run_timeout: float | None = None
    delete_on_run_timeout: bool = False
    run_end_time: datetime | None = None


@dataclass(frozen=True)
class Failure:
    """Why a sandbox or an operation failed."""

    reason: str
    message: str


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox's settings and state, as of one read."""

    id: str
    alias: str
    state: State
    desired_state: State
    ready: bool
    failure: Failure | None
    template: str
    template_digest: str
    snapshot: str
    resources: Resources
    isolation: Isolation | None
    env: Mapping[str, str] = field(repr=False)
    labels: Mapping[str, str]
    network_policy: NetworkPolicy
    secrets: Sequence[SecretAttachment]
    lifecycle: Lifecycle
    parent_id: str
    worker_id: str
    create_time: datetime
    update_time: datetime
    last_active_time: datetime | None
    etag: str
    cold: bool = False
    offline: bool = False
    rate_limits: RateLimits = RateLimits()
    # `disk_full` while its worker has paused it for lack of disk. It then goes on by itself.
    pause_cause: str = ""


@dataclass(frozen=True)
class ForkChild:
    """What differs for one child of a fork."""

    alias: str = ""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """A sandbox's CPU time, memory and disk use, measured from outside the guest."""

    cpu_time: float
    memory_bytes: int
    disk_bytes: int
    measure_time: datetime


@dataclass(frozen=True)
class Event:
    """One change of a sandbox's state."""

    sequence: int
    time: datetime
    sandbox_id: str
    state: State
    previous_state: State | None
    cause: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Operation:
    """A change that takes time, such as a create or a suspend."""

    name: str
    done: bool
    failure: Failure | None
    verb: str
    build_id: str
    sandbox_id: str
    child_ids: Sequence[str]
    create_time: datetime
    deadline_time: datetime | None
    end_time: datetime | None


@dataclass(frozen=True)
class Snapshot:
    """A sandbox's saved memory and disk, which new sandboxes can start from."""

    id: str
    alias: str
    sandbox_id: str
    labels: Mapping[str, str]
    template_digest: str
    resources: Resources
    size_bytes: int
    create_time: datetime
    offline: bool = False


@dataclass(frozen=True)
class StartCommand:
    """The command that a template has running in every new sandbox, and its readiness probe."""

    argv: tuple[str, ...]
    ready_port: int
    ready_path: str
    ready_argv: tuple[str, ...]
    ready_timeout: float


@dataclass(frozen=True)
class BuildStep:
    """One Dockerfile instruction of a build."""

    instruction: str
    line: int
    ran: bool
    digest: str


@dataclass(frozen=True)
class Provenance:
    """What a template was built from, and by whom."""

    kind: Literal["image", "archive", "dockerfile", "sandbox"]
    source: str
    source_digest: str
    context_digest: str
    steps: tuple[BuildStep, ...]
    builder: str
    build_id: str


@dataclass(frozen=True)
class TemplateRestriction:
    """The template digests that new sandboxes may use, if it is `enforced`."""

    enforced: bool
    digests: tuple[str, ...]
    etag: str


@dataclass(frozen=True)
class HealthCheck:
    """An image's `HEALTHCHECK`, which is only recorded. Times are in seconds."""

    test: tuple[str, ...]
    interval: float | None
    timeout: float | None
    start_period: float | None
    start_interval: float | None
    retries: int


@dataclass(frozen=True)
class Template:
    """The disk and defaults that a sandbox starts from."""

    name: str
    digest: str
    """Empty for a built-in template until its first use builds it."""
    user: str
    cwd: str
    env: Mapping[str, str]
    size_bytes: int
    create_time: datetime | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    labels: Mapping[str, str]
    exposed_ports: tuple[str, ...]
    volumes: tuple[str, ...]
    health_check: HealthCheck | None
    stop_signal: str
    on_build: tuple[str, ...]
    start: StartCommand | None
    provenance: Provenance | None
    resources: Resources


@dataclass(frozen=True)
class Capacity:
    """What a worker can hold, or has allocated."""

    sandboxes: int
    vcpus: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True)
class Worker:
    """A service that runs sandboxes on one node, with its health and capacity."""

    id: str
    healthy: bool
    problem: str
    isolation: Isolation | None
    driver: str
    driver_version: str
    driver_reason: str
    capacity: Capacity
    allocated: Capacity
    heartbeat_time: datetime | None
    cordoned: bool
    draining: bool
    shared_store: bool
    host: str


@dataclass(frozen=True)
class DiskUse:
    """How much of a worker's disk one kind of data takes."""

    kind: str
    size_bytes: int


@dataclass(frozen=True)
class SandboxDiskUse:
    """How much of its worker's disk a sandbox takes. Deleting it frees `exclusive_bytes`."""

    sandbox_id: str
    size_bytes: int
    exclusive_bytes: int


@dataclass(frozen=True)
class WorkerDisk:
    """A worker's disk: what is free, how much of that is kept back, and what uses the rest."""

    worker_id: str
    volume: str
    free_bytes: int
    reserve_bytes: int
    uses: Sequence[DiskUse]
    largest_sandboxes: Sequence[SandboxDiskUse]
    held_sandboxes: int


@dataclass(frozen=True)
class Pruned:
    """What dropping a worker's caches freed, by kind."""

    worker_id: str
    freed: Sequence[DiskUse]


@dataclass(frozen=True)
class Vmm:
    """A VMM version, with counts of the sandboxes and snapshots that depend on it."""

    name: str
    running_sandboxes: int
    suspended_sandboxes: int
    snapshots: int
    is_default: bool
    retired: bool


@dataclass(frozen=True)
class VmmDependent:
    """A sandbox or snapshot that depends on a VMM version."""

    id: str
    project_id: str
    kind: Literal["running", "suspended", "snapshot"]


@dataclass(frozen=True)
class VmmRetirement:
    """The VMM versions that a `retire` covers, and what depends on them."""

    vmms: Sequence[Vmm]
    dependents: Sequence[VmmDependent]
    """The first 100 of each kind. `vmms` counts them all."""


@dataclass(frozen=True)
class QuotaAmounts:
    """An amount of each resource that a quota counts."""

    sandboxes: int | None
    active_sandboxes: int | None
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    snapshots: int | None
    templates: int | None
    template_names: int | None
    builds: int | None
    uploads: int | None


@dataclass(frozen=True)
class Quota:
    """A project's limits, and how much of each it uses."""

    limits: QuotaAmounts
    """`None` is no limit."""
    used: QuotaAmounts
    etag: str


@dataclass(frozen=True)
class Project:
    """A tenant, which owns sandboxes, templates, users and keys."""

    id: str
    name: str
    disabled: bool
    create_time: datetime


@dataclass(frozen=True)
class User:
    """A person who can log in to a project."""

    id: str
    username: str
    role: Role
    operator: bool
    create_time: datetime
    etag: str
    oidc: bool


@dataclass(frozen=True)
class OidcProvider:
    """The deployment's OIDC provider, as a client needs it to start a login."""

    issuer: str
    authorization_url: str
    client_id: str
    scopes: Sequence[str]


@dataclass(frozen=True)
class AuditEntry:
    """One call in the audit log: who made it, on what, and how it ended."""

    id: str
    time: datetime
    project_id: str
    subject: str
    credential_id: str
    address: str
    method: str
    outcome: str
    resources: Mapping[str, str]
    request_id: str


@dataclass(frozen=True)
class ApiKey:
    """A credential for programs, limited by its scopes and sandbox labels."""

    id: str
    display_name: str
    scopes: Sequence[Scope]
    sandbox_labels: Mapping[str, str]
    expire_time: datetime | None
    secret: str = field(repr=False)
    """The key itself. Only `keys.create` returns it."""
    creator_id: str
    create_time: datetime
    revoke_time: datetime | None


@dataclass(frozen=True)
class Identity:
    """Who a client is: its project, its user or API key, and its scopes."""

    project: Project
    user: User | None
    api_key_id: str
    scopes: Sequence[Scope]
    sandbox_labels: Mapping[str, str]


@dataclass(frozen=True)
class AccessToken:
    """A login's token, for `Client(access_token=...)`."""

    access_token: str = field(repr=False)
    expire_time: datetime
