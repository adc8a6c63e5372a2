"""The routes that make, change and end a sandbox."""

import contextlib
import hashlib
import time
from typing import Any

from google.protobuf.empty_pb2 import Empty
from pydantic import Field, PositiveInt

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh.v1.permissions_pb2 import SCOPE_EXEC, SCOPE_POLICY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import MAX_LIFETIME_SECONDS
from sandmesh_gateway.e2b import errors, header_rules, hosts, limits, metadata, network, views
from sandmesh_gateway.e2b.bodies import Body, Count, parse
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.templates import names
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply

NO_CONTENT = Reply(204)


class _WithTimeout(Body):
    timeout: int | None = None

    @property
    def seconds(self) -> int:
        if self.timeout is None:
            return limits.DEFAULT_TIMEOUT_SECONDS
        # Programs say "for ever" with a large number.
        return min(max(self.timeout, 1), int(MAX_LIFETIME_SECONDS))


class _WithShape(_WithTimeout):
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")


class _AutoResume(Body):
    enabled: bool = False


class NewSandbox(_WithShape):
    """The body of a create."""

    template: str = Field(alias="templateID")
    timeout: PositiveInt | None = None
    metadata: dict[str, str] | None = None
    env_vars: dict[str, str] | None = None
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: _AutoResume | None = None
    internet: bool | None = Field(None, alias="allow_internet_access")
    egress: network.NewNetwork | None = Field(None, alias="network")
    # Every sandbox needs its token, whatever this says.
    secure: bool = True
    paused_retention_seconds: Any = None
    mcp: Any = None
    iam: Any = None
    volume_mounts: Any = None


class _Connect(_WithShape):
    memory: bool = True


class _Timeout(_WithTimeout):
    timeout: int


class _Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class _Fork(_WithTimeout):
    timeout: PositiveInt | None = None
    count: Count = 1


def spec_of(new: NewSandbox, *, may_write_policy: bool) -> pb.Sandbox:
    """Translates a create's body to a native sandbox, apart from its template or snapshot."""
    new.refuse("iam")
    if new.volume_mounts:
        raise errors.unsupported_feature("volumes")
    # The client starts the gateway itself, so a project's own template of that name will do.
    if new.mcp and new.template != "mcp-gateway":
        raise errors.unsupported_feature("mcp-gateway")
    if new.paused_retention_seconds is not None:
        raise unsupported("`pausedRetentionSeconds`")
    egress = new.egress or network.NewNetwork()
    resumes = bool(new.auto_resume and new.auto_resume.enabled)
    if not new.auto_pause_memory and (resumes or not new.auto_pause):
        raise invalid("autoPauseMemory=false needs autoPause, and cannot go with autoResume")
    lifecycle = pb.Lifecycle(
        idle_action=pb.Lifecycle.IDLE_ACTION_NONE,
        wake_on_use=resumes,
        delete_on_run_timeout=not new.auto_pause,
        disk_only_on_run_timeout=not new.auto_pause_memory,
    )
    if resumes:
        after_use = max(new.seconds, limits.MIN_AUTO_RESUME_SECONDS)
        lifecycle.wake_on_use_run_timeout.FromSeconds(after_use)
    lifecycle.run_timeout.FromSeconds(new.seconds)
    spec = pb.Sandbox(
        env=new.env_vars,
        resources=pb.Resources(vcpus=new.cpu_count, memory_mib=new.memory_mb),
        lifecycle=lifecycle,
        network_policy=network.policy_of(egress, new.internet, may_write=may_write_policy),
        secrets=header_rules.attachments_of(egress.rules),
    )
    metadata.assign(spec, new.metadata or {})
    return spec


async def create(account: Account, exchange: Exchange, _: str) -> Reply:
    native, new = account.native, parse(NewSandbox, await exchange.body())
    spec = spec_of(new, may_write_policy=account.has_scope(SCOPE_POLICY))
    public_ports = hosts.wants_public_ports(account, new.egress)
    key = exchange.headers.get("idempotency-key", "")
    new.template = await names.resolve(native, new.template)

    async def begin(source: str) -> Any:
        sandbox = pb.Sandbox()
        sandbox.CopyFrom(spec)
        setattr(sandbox, source, new.template)
        request_id = key and f"e2b-{source}-{hashlib.sha256(key.encode()).hexdigest()}"
        while True:
            try:
                return await native.call("CreateSandbox", sandbox=sandbox, request_id=request_id)
            except ServiceError as error:
                # Each call has waited for the build, which ends by its deadline.
                if error.reason is not Reason.TEMPLATE_BUILDING:
                    raise

    # To E2B, a snapshot is a kind of template.
    try:
        operation = await begin("snapshot" if new.template.startswith("snp_") else "template")
    except ServiceError as error:
        if (error.reason, error.field) != (Reason.NOT_FOUND, "sandbox.template"):
            raise
        try:
            operation = await begin("snapshot")
        except ServiceError as second:
            if second.reason is not Reason.NOT_FOUND:
                raise second from None
            if new.template in ("desktop", "mcp-gateway"):
                raise errors.unsupported_feature(new.template) from None
            raise error from None
    try:
        sandbox = await native.wait_for(operation, pb.Sandbox())
        return json_reply(201, await _summary_with_token(account, sandbox, public_ports))
    except ServiceError as error:
        if key and error.retry_after is not None:
            # A repeat will find this sandbox, and an earlier one may have returned it.
            raise
        operation.metadata.Unpack(made := OperationMetadata())
        await _discard(account, made.sandbox_id)
        raise


async def get(account: Account, _: Exchange, sandbox_id: str) -> Reply:
    sandbox = await get_unless_failed(account, sandbox_id)
    sandbox.state = views.state_of(sandbox)
    public_ports = await account.credentials.has_public_ports(account, sandbox.id)
    view = views.detail(sandbox, public_ports=public_ports)
    return json_reply(200, view | {"domain": hosts.domain_of(account)})


async def connect(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    """Wakes the sandbox if it is parked, extends its timeout, and returns it with its token."""
    native, request = account.native, parse(_Connect, await exchange.body())
    sandbox = await get_unless_failed(account, sandbox_id)
    parked = not {sandbox.state, sandbox.desired_state}.isdisjoint(views.STATES["paused"])
    size = pb.Resources(vcpus=request.cpu_count, memory_mib=request.memory_mb)
    resized = any(getattr(sandbox.resources, field.name) != n for field, n in size.ListFields())
    # As on E2B, a sandbox that is running keeps its size.
    if parked and resized and request.memory:
        raise unsupported("restoring memory at another size", 'resume with the action "reboot"')
    lifecycle = sandbox.lifecycle
    # It never shortens a run, so a sandbox that was made with no timeout gets none.
    ends_sooner = lifecycle.run_end_time.ToMilliseconds() / 1000 < time.time() + request.seconds
    if lifecycle.HasField("run_timeout") and (parked or ends_sooner):
        await _set_run_timeout(account, sandbox.id, request.seconds)
    if parked:
        if request.memory:
            operation = await native.call("WakeSandbox", sandbox_id=sandbox.id)
        else:
            operation = await native.call("RestartSandbox", sandbox_id=sandbox.id, resources=size)
        await native.wait_for(operation, sandbox)
    return json_reply(201 if parked else 200, await _summary_with_token(account, sandbox))


async def set_timeout(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    request = parse(_Timeout, await exchange.body())
    sandbox = await account.native.call("GetSandbox", sandbox_id=sandbox_id)
    # Programs that keep a sandbox alive learn from this that it needs a connect.
    if {sandbox.state, sandbox.desired_state} == {pb.STATE_SUSPENDED}:
        raise ServiceError(Reason.NOT_FOUND, f"sandbox {sandbox.id} is paused; connect to it")
    await _set_run_timeout(account, sandbox.id, request.seconds)
    return NO_CONTENT


async def kill(account: Account, _: Exchange, sandbox_id: str) -> Reply:
    operation = await account.native.call("DeleteSandbox", sandbox_id=sandbox_id)
    await account.native.wait_for(operation, Empty())
    return NO_CONTENT


async def pause(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, request = account.native, parse(_Pause, await exchange.body())
    request.refuse("require_healthy_guest")
    sandbox = await get_unless_failed(account, sandbox_id)
    if sandbox.state == sandbox.desired_state == pb.STATE_SUSPENDED:
        return json_reply(409, {"code": 409, "message": f"{sandbox.id} is already paused"})
    try:
        operation = await native.call(
            "SuspendSandbox", sandbox_id=sandbox.id, disk_only=not request.memory
        )
        await native.wait_for(operation, sandbox)
    except ServiceError as error:
        if error.reason is Reason.OPERATION_ABORTED:
            # Its own status is 409, which clients take for "already paused".
            raise ServiceError(Reason.NOT_FOUND, error.message) from None
        raise
    return NO_CONTENT


async def fork(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, request = account.native, parse(_Fork, await exchange.body())
    public_ports = await account.credentials.has_public_ports(account, sandbox_id)
    parent = await native.call("GetSandbox", sandbox_id=sandbox_id)
    operation = await native.call(
        "ForkSandbox",
        sandbox_id=sandbox_id,
        count=request.count,
        inherit_secrets=any(map(header_rules.is_rule, parent.secrets)),
    )
    operation.metadata.Unpack(made := OperationMetadata())
    # Before they run: the timeout that they inherit could end one while its siblings start.
    refusals: dict[str, ServiceError] = {}
    for child_id in made.child_ids:
        try:
            await _set_run_timeout(account, child_id, request.seconds)
        except ServiceError as error:
            refusals[child_id] = error
    children = (await native.wait_for(operation, pb.ForkSandboxResponse())).results
    results: list[views.Json] = []
    for child_id, child in zip(made.child_ids, children, strict=True):
        try:
            if child.HasField("error"):
                raise ServiceError.from_status(child.error)
            if child_id in refusals:
                raise refusals[child_id]
            summary = await _summary_with_token(account, child.sandbox, public_ports)
            results.append({"sandbox": summary})
        except ServiceError as error:
            await _discard(account, child_id)
            status = errors.api_reply(error).status
            results.append({"error": {"code": status, "message": error.message}})
    return json_reply(201, results)


async def get_unless_failed(account: Account, sandbox_id: str) -> pb.Sandbox:
    """Gets a sandbox, and raises if it has failed, since E2B has no state for that."""
    sandbox: pb.Sandbox = await account.native.call("GetSandbox", sandbox_id=sandbox_id)
    if sandbox.state == pb.STATE_FAILED:
        message = f"sandbox {sandbox.id} has failed: {sandbox.failure.message}"
        raise ServiceError(Reason.WRONG_STATE, message)
    return sandbox


async def _set_run_timeout(account: Account, sandbox_id: str, seconds: int) -> None:
    change = {"lifecycle": {"run_timeout": {"seconds": seconds}}}
    await account.native.call("UpdateSandbox", sandbox_id=sandbox_id, sandbox=change)


async def _discard(account: Account, sandbox_id: str) -> None:
    """Deletes a sandbox whose id the client is not told, and so could not delete itself."""
    with contextlib.suppress(ServiceError):
        await account.native.call("DeleteSandbox", sandbox_id=sandbox_id)


async def _summary_with_token(
    account: Account, sandbox: pb.Sandbox, public_ports: bool = False
) -> views.Json:
    view = views.summary(sandbox) | {"domain": hosts.domain_of(account)}
    if account.has_scope(SCOPE_EXEC):
        issued = await account.credentials.issue(account, sandbox.id, public_ports=public_ports)
        view |= {"envdAccessToken": issued.token, "trafficAccessToken": issued.traffic_token}
    return view
