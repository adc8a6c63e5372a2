# Generated from sandmesh/_async/client.py by scripts/generate. DO NOT EDIT.
"""The client, which is the SDK's entry point: it creates and finds sandboxes."""

import builtins
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from datetime import datetime
from typing import Self
from urllib.parse import quote

from google.protobuf.empty_pb2 import Empty

from sandmesh import _limits, _requests, records
from sandmesh._config import resolve_config
from sandmesh._convert import to_message, to_record
from sandmesh._hints import ExplainsAttributes, explains_keywords
from sandmesh._requests import LabelFilter, Rules, Seconds, Secrets
from sandmesh._sync import accounts, catalog, runtime
from sandmesh._sync.connection import Connection
from sandmesh._sync.creation import creating
from sandmesh._sync.reports import Reports
from sandmesh._sync.sandbox import Sandbox
from sandmesh._sync.templates import Templates
from sandmesh.v1 import events_pb2, sandboxes_pb2, tokens_pb2


class Client(ExplainsAttributes):
    """A client for one project of one Sandmesh deployment.

    What is not given comes from `SANDMESH_URL` and `SANDMESH_API_KEY`, or else from the local
    profile. `access_token`, from `login`, is used instead of a key. A call is retried for
    `retry_timeout` seconds while the service is unavailable. `ca_file`, or `SANDMESH_CA_FILE`,
    holds the root certificates to trust for an `https` URL, in place of the public ones.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        access_token: str | None = None,
        retry_timeout: float = _limits.DEFAULT_RETRY_SECONDS,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        config = resolve_config(url, api_key if access_token is None else "", ca_file=ca_file)
        self.url = config.endpoint.url
        self._connection = connection = Connection(config, access_token, retry_timeout)
        self.templates = Templates(connection)
        self.snapshots = catalog.Snapshots(connection)
        self.reports = Reports(connection)
        self.policies = catalog.Policies(connection)
        self.secrets = catalog.Secrets(connection)
        self.workers = catalog.Workers(connection)
        self.vmms = catalog.Vmms(connection)
        self.operations = catalog.Operations(connection)
        self.quota = catalog.Quotas(connection)
        self.projects = accounts.Projects(connection)
        self.users = accounts.Users(connection)
        self.keys = accounts.Keys(connection)
        self.audit = accounts.Audit(connection)

    def __repr__(self) -> str:
        return f"<Client {self.url}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the connections. Sandboxes and their commands keep running."""
        self._connection.close()

    @explains_keywords
    def create(
        self,
        template: str | None = None,
        *,
        image: str | None = None,
        login: _requests.Login | None = None,
        refresh: bool = False,
        snapshot: str | None = None,
        cold: bool = False,
        alias: str | None = None,
        vcpus: int | None = None,
        memory_mib: int | None = None,
        disk_mib: int | None = None,
        disk_mib_per_second: int | None = None,
        disk_operations_per_second: int | None = None,
        network_mib_per_second: int | None = None,
        offline: bool | None = None,
        env: Mapping[str, str] | None = None,
        labels: Mapping[str, str] | None = None,
        annotations: Mapping[str, str] | None = None,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] | None = None,
        rules: Rules | None = None,
        allow_public: bool | None = None,
        policy: str | records.NetworkPolicy | None = None,
        secrets: Secrets | None = None,
        idle_timeout: Seconds | None = None,
        idle_action: records.IdleAction | None = None,
        wake_on_use: bool | None = None,
        ttl: Seconds | None = None,
        expire_time: datetime | None = None,
        run_timeout: Seconds | None = None,
        delete_on_run_timeout: bool | None = None,
        disk_only_on_run_timeout: bool | None = None,
        wake_on_use_run_timeout: Seconds | None = None,
        require_kvm: bool = False,
        capacity_timeout: Seconds | None = None,
        worker: str | None = None,
        on_log: Callable[[str], object] | None = None,
    ) -> Sandbox:
        """Creates a sandbox and returns it once it is ready. Leaving its `with` block deletes it.

        If the call fails or is interrupted, the sandbox is deleted. Durations are seconds or a
        `timedelta`.

        Args:
            template: A name or digest; `base` by default. The first use of a built-in one, such as
                `docker`, may have to build it.
            image: An image in a registry, such as `python:3.13-slim`, to start from instead. Its
                first use builds a template, which needs the `templates` scope.
            login: A username and password for the registry of `image`.
            refresh: Looks the tag of `image` up again. Otherwise only its first use does.
            snapshot: A snapshot's id or alias, to start from instead of a template.
            cold: Boots the disk of `snapshot` without its memory.
            alias: A name, unique in the project, that can stand for the id.
            vcpus: By default, the template's or snapshot's. `base` has 1.
            memory_mib: Likewise; `base` has 512.
            disk_mib: The writable disk, on top of the template's files. `base` has 4096.
            disk_mib_per_second: Limits disk reads and writes together. Each of the three rates is
                by default the most that the deployment allows.
            disk_operations_per_second: Limits disk requests.
            network_mib_per_second: Limits traffic, in each direction.
            offline: Gives it no network device. By default, it is as its snapshot was.
            env: Environment variables for every command.
            labels: Keys and values that `list`, `events` and `purge` can select by.
            annotations: Keys and values of any text, which only `list` can select by.
            allow: Short network rules, such as `*.example.com`. An empty list denies everything.
            deny: Short rules that override any allow.
            rules: Network rules in full form.
            allow_public: Allows any public destination that no rule denies.
            policy: A named policy, or a `NetworkPolicy`. With no policy and no rules, the project's
                policy named `default` applies, or else everything is denied.
            secrets: Secrets for the proxy to add to requests: names, or `SecretAttachment`s.
            idle_timeout: How long without activity counts as idle; 15 minutes by default.
            idle_action: What happens when it is idle; `"suspend"` by default.
            wake_on_use: Whether using a parked sandbox wakes it; true by default.
            ttl: Deletes it after this long, in any state.
            expire_time: Deletes it at this time, instead of after `ttl`.
            run_timeout: Suspends it, however busy, this long after it starts or wakes from a
                suspend.
            delete_on_run_timeout: Deletes it at the end of `run_timeout` instead.
            disk_only_on_run_timeout: Drops its memory at the end of `run_timeout`.
            wake_on_use_run_timeout: Stands in for `run_timeout` after using it has woken it.
            require_kvm: Refuses an emulated VM.
            capacity_timeout: How long to wait for capacity before raising `CapacityError`. By
                default, it raises at once.
            worker: The worker to start on. For operators.
            on_log: Called with each piece of the log, if the template has to be built first.
        """
        resources = _requests.drop_none(vcpus=vcpus, memory_mib=memory_mib, disk_mib=disk_mib)
        rate_limits = _requests.drop_none(
            disk_mib_per_second=disk_mib_per_second,
            disk_operations_per_second=disk_operations_per_second,
            network_mib_per_second=network_mib_per_second,
        )
        lifecycle = _requests.drop_none(
            idle_timeout=idle_timeout,
            idle_action=idle_action,
            wake_on_use=wake_on_use,
            ttl=ttl,
            expire_time=expire_time,
            run_timeout=run_timeout,
            delete_on_run_timeout=delete_on_run_timeout,
            disk_only_on_run_timeout=disk_only_on_run_timeout,
            wake_on_use_run_timeout=wake_on_use_run_timeout,
        )
        sandbox = to_message(
            sandboxes_pb2.Sandbox,
            template=template,
            image=image,
            pull=_requests.image_pull(login, refresh),
            snapshot=snapshot,
            cold=cold,
            alias=alias,
            resources=resources or None,
            rate_limits=rate_limits or None,
            offline=offline,
            env=env,
            labels=labels,
            annotations=annotations,
            network_policy=_requests.network_policy(policy, allow, deny, rules, allow_public),
            secrets=_requests.attachments(secrets),
            lifecycle=lifecycle or None,
            isolation="kvm" if require_kvm else None,
        )
        kind = sandboxes_pb2.CreateSandboxRequest
        request = to_message(
            kind, sandbox=sandbox, capacity_timeout=capacity_timeout, worker_id=worker
        )
        may_build = image or template not in (None, "base")
        with creating(self._connection, request, on_log if may_build else None) as operation:
            ready = self._connection.wait_for_result(operation, sandboxes_pb2.Sandbox)
            return Sandbox(
                self._connection,
                to_record(records.SandboxInfo, ready),
                owned=True,
                session=ready.session,
            )

    def get(self, sandbox_id: str) -> Sandbox:
        """Returns a sandbox, by id or alias. Never wakes it, and `with` does not delete it."""
        request = to_message(sandboxes_pb2.GetSandboxRequest, sandbox_id=sandbox_id)
        info = self._connection.fetch(request, sandboxes_pb2.Sandbox, records.SandboxInfo)
        return Sandbox(self._connection, info)

    def sandbox(self, sandbox_id: str) -> Sandbox:
        """Returns a handle without calling the server, so it works without the `read` scope.

        Its `id` is the id or alias as given, and it has no `info` before a change or a `refresh`.
        """
        request = to_message(sandboxes_pb2.GetSandboxRequest, sandbox_id=sandbox_id)
        return Sandbox(self._connection, request.sandbox_id)

    def list(
        self,
        *,
        labels: LabelFilter | None = None,
        annotations: Mapping[str, str] | None = None,
        state: records.State | Sequence[records.State] | None = None,
    ) -> builtins.list[Sandbox]:
        """Returns the sandboxes that have all of `labels` and `annotations`, and any of `state`.

        The oldest is first. A label whose value is `None` matches any value.
        """
        label = _requests.label_filter(labels)
        annotation = [f"{quote(key)}={value}" for key, value in (annotations or {}).items()]
        request = to_message(
            sandboxes_pb2.ListSandboxesRequest, label=label, annotation=annotation, state=state
        )
        reply = sandboxes_pb2.ListSandboxesResponse
        infos = self._connection.fetch_all(request, reply, records.SandboxInfo)
        return [Sandbox(self._connection, info) for info in infos]

    def purge(self, *, labels: Mapping[str, str]) -> builtins.list[str]:
        """Deletes every sandbox that has all of `labels`, and returns their ids."""
        request = to_message(sandboxes_pb2.PurgeSandboxesRequest, labels=labels)
        reply = self._connection.run_operation(request, sandboxes_pb2.PurgeSandboxesResponse)
        return [*reply.sandbox_ids]

    def events(
        self,
        *,
        sandbox_id: str | None = None,
        labels: LabelFilter | None = None,
        after_sequence: int | None = None,
    ) -> Generator[records.Event, None, None]:
        """Yields sandboxes' changes of state as they happen, and never ends by itself.

        `sandbox_id` and `labels` select sandboxes. With `after_sequence`, it first replays the
        events that came after that one.
        """
        label = _requests.label_filter(labels)
        kind = events_pb2.WatchEventsRequest
        request = to_message(
            kind, sandbox_id=sandbox_id, label=label, after_sequence=after_sequence
        )
        replies = self._connection.follow(lambda: request, events_pb2.WatchEventsResponse)
        with runtime.closing(replies):
            for reply in replies:
                request.after_sequence = reply.sequence
                if reply.HasField("event"):
                    yield to_record(records.Event, reply.event)

    def login(
        self, username: str, password: str, *, project: str | None = None
    ) -> records.AccessToken:
        """Logs a user in, and returns a token for `Client(access_token=...)`.

        `project` is `default` unless given. This client keeps its own credential.
        """
        kind = tokens_pb2.LoginRequest
        request = to_message(kind, project=project, username=username, password=password)
        reply = self._connection.management.call(request, tokens_pb2.AccessToken, None)
        return to_record(records.AccessToken, reply)

    def oidc_provider(self) -> records.OidcProvider:
        """Returns the OIDC provider to send a browser to, before `login_with_oidc`."""
        request = tokens_pb2.GetOidcProviderRequest()
        reply = self._connection.management.call(request, tokens_pb2.OidcProvider, None)
        return to_record(records.OidcProvider, reply)

    def login_with_oidc(
        self, code: str, code_verifier: str, redirect_uri: str, *, project: str | None = None
    ) -> records.AccessToken:
        """Logs a user in like `login`, with the code that the OIDC provider gave the browser.

        `code_verifier` (for PKCE) and `redirect_uri` are those of the authorization request.
        """
        proof = {"code": code, "code_verifier": code_verifier, "redirect_uri": redirect_uri}
        request = to_message(tokens_pb2.LoginWithOidcRequest, project=project, **proof)
        reply = self._connection.management.call(request, tokens_pb2.AccessToken, None)
        return to_record(records.AccessToken, reply)

    def console_link(self) -> str:
        """Returns a link that logs a browser in to the console, once and within 10 minutes.

        The browser shares this client's login or API key, and its access ends with that.
        """
        request = tokens_pb2.CreateLoginTicketRequest(api_key=self._connection.config.api_key)
        reply = self._connection.call(request, tokens_pb2.LoginTicket)
        return f"{self.url}/console/#ticket={reply.ticket}"

    def logout(self) -> None:
        """Revokes this client's `access_token`."""
        self._connection.call(tokens_pb2.LogoutRequest(), Empty)

    def identity(self) -> records.Identity:
        """Returns this client's project, its user or API key, and its scopes."""
        request = tokens_pb2.GetIdentityRequest()
        return self._connection.fetch(request, tokens_pb2.Identity, records.Identity)
