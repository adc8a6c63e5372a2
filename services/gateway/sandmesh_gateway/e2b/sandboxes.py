"""The routes that make, change and end a sandbox."""

import contextlib
import hashlib
import time
from typing import Any

from google.protobuf.empty_pb2 import Empty
from pydantic import Field

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh.v1.permissions_pb2 import SCOPE_EXEC, SCOPE_POLICY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import errors, limits, network, views
from sandmesh_gateway.e2b.bodies import Body, Count, parse
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import unsupported
from sandmesh_gateway.e2b.exchange import Exchange, json_reply
from sandmesh_gateway.http.replies import Reply

DONE = Reply(204)


class _Timed(Body):
    timeout: Count | None = None

    @property
    def seconds(self) -> int:
        return limits.DEFAULT_TIMEOUT_SECONDS if self.timeout is None else max(self.timeout, 1)


class _Shaped(_Timed):
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")


class _AutoResume(Body):
    enabled: bool = False


class NewSandbox(_Shaped):
    template: str = Field(alias="templateID")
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


class _Connect(_Shaped):
    memory: bool = True


class _Timeout(_Timed):
    timeout: Count


class _Pause(Body):
    memory: bool = True
    require_healthy_guest: bool = False


class _Fork(_Timed):
    count: Count = 1


def spec_of(new: NewSandbox, *, may_write_policy: bool) -> pb.Sandbox:
    """All but what it starts from."""
    new.refuse("mcp", "iam", "volume_mounts")
    if new.paused_retention_seconds is not None:
        raise unsupported("`pausedRetentionSeconds`")
    egress = new.egress or network.NewNetwork()
    egress.refuse(
        "allow_public_traffic", "expose_localhost_ports", "mask_request_host", "https_ports"
    )
    if new.auto_pause and not new.auto_pause_memory:
        raise _needs_memory()
    lifecycle = pb.Lifecycle(
        idle_action=pb.Lifecycle.IDLE_ACTION_NONE,
        wake_on_use=bool(new.auto_resume and new.auto_resume.enabled),
        delete_on_run_timeout=not new.auto_pause,
    )
    lifecycle.run_timeout.FromSeconds(new.seconds)
    return pb.Sandbox(
        labels=new.metadata,
        env=new.env_vars,
        resources=pb.Resources(vcpus=new.cpu_count, memory_mib=new.memory_mb),
        lifecycle=lifecycle,
        network_policy=network.policy_of(egress, new.internet, may_write=may_write_policy),
    )


async def create(account: Account, exchange: Exchange, _: str) -> Reply:
    native, new = account.native, parse(NewSandbox, await exchange.body())
    spec = spec_of(new, may_write_policy=account.may(SCOPE_POLICY))
    key = exchange.headers.get("idempotency-key", "")

    async def begin(source: str) -> Any:
        sandbox = pb.Sandbox()
        sandbox.CopyFrom(spec)
        setattr(sandbox, source, new.template)
        request_id = key and f"e2b-{source}-{hashlib.sha256(key.encode()).hexdigest()}"
        return await native.call("CreateSandbox", sandbox=sandbox, request_id=request_id)

    # To E2B, a snapshot is a kind of template.
    try:
        operation = await begin("snapshot" if new.template.startswith("snp_") else "template")
    except ServiceError as error:
        if (error.reason, error.field) != (Reason.NOT_FOUND, "sandbox.template"):
            raise
        try:
            operation = await begin("snapshot")
        except ServiceError as second:
            raise (error if second.reason is Reason.NOT_FOUND else second) from None
    try:
        sandbox = await native.result(operation, pb.Sandbox())
        return json_reply(201, await _handed_over(account, sandbox))
    except ServiceError as error:
        if key and error.retry_after is not None:
            # A repeat will find this sandbox, and an earlier one may have handed it over.
            raise
        operation.metadata.Unpack(made := OperationMetadata())
        await _discard(account, made.sandbox_id)
        raise


async def get(account: Account, _: Exchange, sandbox_id: str) -> Reply:
    return json_reply(200, views.detail(await usable(account, sandbox_id)))


async def connect(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, request = account.native, parse(_Connect, await exchange.body())
    sandbox = await usable(account, sandbox_id)
    shape = sandbox.resources
    if request.cpu_count not in (None, shape.vcpus) or request.memory_mb not in (
        None,
        shape.memory_mib,
    ):
        raise unsupported("changing a sandbox's CPUs or memory")
    parked = not {sandbox.state, sandbox.desired_state}.isdisjoint(views.STATES["paused"])
    lifecycle = sandbox.lifecycle
    # It never shortens a run, so a sandbox that was made with no timeout gets none.
    ends_sooner = lifecycle.run_end_time.ToMilliseconds() / 1000 < time.time() + request.seconds
    if lifecycle.HasField("run_timeout") and (parked or ends_sooner):
        await _limit_run(account, sandbox.id, request.seconds)
    if parked:
        verb = "WakeSandbox" if request.memory else "RestartSandbox"
        await native.result(await native.call(verb, sandbox_id=sandbox.id), sandbox)
    return json_reply(201 if parked else 200, await _handed_over(account, sandbox))


async def set_timeout(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    await _limit_run(account, sandbox_id, parse(_Timeout, await exchange.body()).seconds)
    return DONE


async def kill(account: Account, _: Exchange, sandbox_id: str) -> Reply:
    operation = await account.native.call("DeleteSandbox", sandbox_id=sandbox_id)
    await account.native.result(operation, Empty())
    return DONE


async def pause(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, request = account.native, parse(_Pause, await exchange.body())
    request.refuse("require_healthy_guest")
    if not request.memory:
        raise _needs_memory()
    sandbox = await usable(account, sandbox_id)
    if sandbox.state == sandbox.desired_state == pb.STATE_SUSPENDED:
        return json_reply(409, {"code": 409, "message": f"{sandbox.id} is already paused"})
    try:
        await native.result(await native.call("SuspendSandbox", sandbox_id=sandbox.id), sandbox)
    except ServiceError as error:
        if error.reason is Reason.OPERATION_ABORTED:
            # Its own status is 409, which clients take for "already paused".
            raise ServiceError(Reason.NOT_FOUND, error.message) from None
        raise
    return DONE


async def fork(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, request = account.native, parse(_Fork, await exchange.body())
    operation = await native.call("ForkSandbox", sandbox_id=sandbox_id, count=request.count)
    operation.metadata.Unpack(made := OperationMetadata())
    # Before they run: the timeout that they inherit could end one while its siblings start.
    refusals: dict[str, ServiceError] = {}
    for child_id in made.child_ids:
        try:
            await _limit_run(account, child_id, request.seconds)
        except ServiceError as error:
            refusals[child_id] = error
    children = (await native.result(operation, pb.ForkSandboxResponse())).results
    results: list[views.Json] = []
    for child_id, child in zip(made.child_ids, children, strict=True):
        try:
            if child.HasField("error"):
                raise ServiceError.from_status(child.error)
            if child_id in refusals:
                raise refusals[child_id]
            results.append({"sandbox": await _handed_over(account, child.sandbox)})
        except ServiceError as error:
            await _discard(account, child_id)
            status = errors.api_reply(error).status
            results.append({"error": {"code": status, "message": error.message}})
    return json_reply(201, results)


async def set_network(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, update = account.native, parse(network.NetworkUpdate, await exchange.body())
    policy = network.policy_of(update, update.internet, may_write=account.may(SCOPE_POLICY))

    async def begin(policy: NetworkPolicy) -> Any:
        return await native.call("SetNetworkPolicy", sandbox_id=sandbox_id, network_policy=policy)

    try:
        operation = await begin(NetworkPolicy(name="default") if policy is None else policy)
    except ServiceError as error:
        if policy is not None or error.reason is not Reason.NOT_FOUND:
            raise
        # As at a create: a project without a default policy denies everything.
        operation = await begin(NetworkPolicy())
    await native.result(operation, pb.Sandbox())
    return DONE


async def usable(account: Account, sandbox_id: str) -> pb.Sandbox:
    """E2B has no state for a sandbox that has failed, so that is an error."""
    sandbox: pb.Sandbox = await account.native.call("GetSandbox", sandbox_id=sandbox_id)
    if sandbox.state == pb.STATE_FAILED:
        message = f"sandbox {sandbox.id} has failed: {sandbox.failure.message}"
        raise ServiceError(Reason.WRONG_STATE, message)
    return sandbox


async def _limit_run(account: Account, sandbox_id: str, seconds: int) -> None:
    change = {"lifecycle": {"run_timeout": {"seconds": seconds}}}
    await account.native.call("UpdateSandbox", sandbox_id=sandbox_id, sandbox=change)


async def _discard(account: Account, sandbox_id: str) -> None:
    """The client is not told its id, and would not know to delete it."""
    with contextlib.suppress(ServiceError):
        await account.native.call("DeleteSandbox", sandbox_id=sandbox_id)


async def _handed_over(account: Account, sandbox: pb.Sandbox) -> views.Json:
    view = views.summary(sandbox)
    if account.may(SCOPE_EXEC):
        view["envdAccessToken"] = await account.credentials.issue(account, sandbox.id)
    return view


def _needs_memory() -> ServiceError:
    return unsupported("a pause without memory", 'connect with on_resume="reboot" to drop it')
