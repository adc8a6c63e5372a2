"""Projects, label-limited keys, scopes, and request ids."""

import asyncio
import re

import pytest

from sandmesh_common.errors import Reason
from sandmesh_controller.limits import LEASE_SECONDS
from tests.controller.world import METHODS, Caller, metadata, refusal, unpack

TEAM = {"team": "red"}
SECRET = {"name": "key", "value": "hunter2", "hosts": ["example.com"]}


@pytest.mark.parametrize("stranger", [{"project": "prj_b"}, {"key": "key_b", "labels": TEAM}])
async def test_nothing_of_a_sandbox_exists_for_another_project_or_other_labels(world, stranger):
    api, other = world.api, world.caller(**stranger)
    create = await api.CreateSandbox(sandbox={"alias": "dev", "labels": {"team": "Red", "a": "b"}})
    box = (await api.result(create)).id
    run = await api.run(box)
    snapshot = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))

    rest = {
        "CreateProcess": {"process": {"argv": ["true"]}},
        "CreateSession": {"process_id": run.process.id},
        "GetProcess": {"process_id": run.process.id},
        "EditNetworkPolicy": {"allow": ["example.com"]},
        "BuildTemplate": {"name": "app"},
        "RollbackSandbox": {"snapshot_id": snapshot.id},
    }
    by_sandbox = {
        name for name, (m, _) in METHODS.items() if "sandbox_id" in m.input_type.fields_by_name
    } - {"WatchEvents", "ListOperations", "ListSnapshots", "RouteSandbox"}
    assert {"DeleteSandbox", "ForkSandbox", "ListEgressLog"} < by_sandbox
    calls = [
        *(
            getattr(other, method)(sandbox_id=name, **rest.get(method, {}))
            for method in by_sandbox
            for name in (box, "dev")
        ),
        other.GetOperation(name=create.name),
        other.WaitOperation(name=create.name),
        other.RenewSession(session_id=run.session.id),
        other.DeleteSession(session_id=run.session.id),
        other.CreateSnapshot(snapshot={"sandbox_id": box}),
        other.GetSnapshot(snapshot_id=snapshot.id),
        other.DeleteSnapshot(snapshot_id=snapshot.id),
        other.create(snapshot=snapshot.id),
        other.RouteSandbox(project_id="prj_b", sandbox_id=box),
    ]
    assert {(await refusal(call)).reason for call in calls} == {Reason.NOT_FOUND}
    assert await other.ids() == await other.ids(label=["team=Red"]) == []
    assert not (await other.ListOperations(sandbox_id=box)).operations
    assert not (await other.ListSnapshots()).snapshots
    assert not (await other.result(other.PurgeSandboxes(labels={"a": "b"}))).sandbox_ids

    own = await other.create()
    stream = other.WatchEvents(after_sequence=0)
    assert [(await stream.read()).event.sandbox_id for _ in range(2)] == ["", own]
    stream.cancel()
    assert (await api.GetSandbox(sandbox_id=box)).ready


async def test_policies_and_secrets_belong_to_their_project(world, api):
    await api.CreatePolicy(policy={"name": "web"})
    await api.CreateSecret(secret=SECRET)
    other = world.caller("prj_b")
    for call in (
        *(getattr(other, f"{verb}Policy")(name="web") for verb in ("Get", "Update", "Delete")),
        *(getattr(other, f"{verb}Secret")(name="key") for verb in ("Get", "Rotate", "Delete")),
        other.create(network_policy={"name": "web"}),
        other.create(secrets=[{"secret": "key"}]),
    ):
        assert (await refusal(call)).reason is Reason.NOT_FOUND
    assert not (await other.ListPolicies()).policies
    assert not (await other.ListSecrets()).secrets


async def test_a_limited_key_cannot_put_anything_out_of_its_own_sight(world):
    limited = world.caller(labels=TEAM)
    box = await limited.create(labels={"job": "1"})
    assert dict((await limited.GetSandbox(sandbox_id=box)).labels) == {"job": "1", **TEAM}
    blue = {"labels": {"team": "blue"}}
    for call in (
        limited.create(**blue),
        limited.UpdateSandbox(sandbox_id=box, sandbox=blue),
        limited.UpdateSandbox(sandbox_id=box, update_mask={"paths": ["labels"]}),
        limited.ForkSandbox(sandbox_id=box, **blue),
        limited.ForkSandbox(sandbox_id=box, children=[{}, blue]),
        limited.CreateSnapshot(snapshot={"sandbox_id": box, **blue}),
    ):
        assert (await refusal(call)).reason is Reason.PERMISSION_DENIED
    assert await world.api.ids() == [box]


async def test_a_limited_key_cannot_change_what_other_sandboxes_depend_on(world, api):
    limited = world.caller(key="key_b", labels=TEAM)
    await limited.CreatePolicy(policy={"name": "web"})
    await limited.CreateSecret(secret=SECRET)
    shared = {"network_policy": {"name": "web"}, "secrets": [{"secret": "key"}]}
    await limited.create(**shared)
    widen = {"name": "web", "policy": {"network_policy": {"allow_public": True}}}
    await limited.result(limited.UpdatePolicy(**widen))
    hidden = await api.create(**shared)
    for call in (
        limited.UpdatePolicy(**widen),
        limited.DeletePolicy(name="web"),
        limited.RotateSecret(name="key", value="other"),
        limited.DeleteSecret(name="key"),
        limited.CreatePolicy(policy={"name": "default"}),
    ):
        error = await refusal(call)
        assert (error.reason, hidden in error.message) == (Reason.PERMISSION_DENIED, False)


async def test_operations_follow_their_sandboxes_out_of_a_keys_sight(world, api):
    limited = world.caller(key="key_b", labels=TEAM)
    box = await api.create(labels=TEAM)
    await api.do("fork", box, labels={"team": "blue"})
    await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box, "labels": {"team": "blue"}}))
    assert [metadata(each).verb for each in (await limited.ListOperations()).operations] == [
        "create"
    ]
    await api.UpdateSandbox(sandbox_id=box, sandbox={"labels": {"team": "blue"}})
    assert not (await limited.ListOperations()).operations


async def test_without_the_read_scope_a_caller_sees_only_its_own_operations(world, api):
    writer = world.caller(scopes="write", key="key_b")
    await writer.create()
    theirs = await api.CreateSandbox()
    assert (await refusal(writer.GetOperation(name=theirs.name))).reason is Reason.MISSING_SCOPE


async def test_without_the_policy_scope_a_caller_only_picks_among_named_policies(world, api):
    await api.CreatePolicy(policy={"name": "web", "network_policy": {"allow": ["example.com"]}})
    await api.CreateSecret(secret=SECRET)
    writer = world.caller(scopes="write")
    box = await writer.create(network_policy={"name": "web"})
    for rules in ({"allow": ["a.com"]}, {"rules": [{"host": "a.com"}]}, {"allow_public": True}):
        for call in (
            writer.create(network_policy=rules),
            writer.SetNetworkPolicy(sandbox_id=box, network_policy=rules),
        ):
            assert (await refusal(call)).reason is Reason.MISSING_SCOPE
    assert (await refusal(writer.create(secrets=[{"secret": "key"}]))).field == "sandbox.secrets"
    smuggled = {"effective_rules": [{"host": "a.com"}]}
    await writer.result(writer.SetNetworkPolicy(sandbox_id=box, network_policy=smuggled))
    assert world.worker.machines[box].egress.policy.ByteSize() == 0


async def test_the_environment_is_shown_only_with_the_exec_scope(world, api):
    box = await api.create(env={"TOKEN": "hunter2"})
    update = {"sandbox_id": box, "sandbox": {"alias": "dev"}, "request_id": "r"}
    for caller, shown in ((api, True), (world.caller(scopes="read write"), False)):
        for answer in (
            await caller.GetSandbox(sandbox_id=box),
            await caller.ListSandboxes(),
            await caller.UpdateSandbox(**update),
            await caller.do("fork", box),
            await caller.do("wake", box),
            await caller.ListOperations(),
        ):
            assert (b"hunter2" in answer.SerializeToString()) == shown


async def test_a_call_without_a_project_is_refused(world):
    nobody = Caller(world, type(world.api.principal)())
    assert (await refusal(nobody.ListSandboxes())).reason is Reason.PERMISSION_DENIED


async def test_every_mutation_returns_its_first_result_when_it_is_repeated(world, api, worker):
    box = await api.create()
    gone = await world.add_worker(cut_off=True, kept_vmms=["qemu-7.2/machine-1"])
    await world.jump(LEASE_SECONDS + 1)
    run = await api.run(box)
    on_box = {"sandbox_id": box}
    requests = {
        "CreateSandbox": {"sandbox": {"alias": "dev", "labels": dict.fromkeys("abcdefgh", "1")}},
        "UpdateSandbox": {**on_box, "sandbox": {"alias": "new"}},
        **{f"{verb}Sandbox": on_box for verb in ("Pause", "Suspend", "Wake", "Restart", "Fork")},
        "CreateSnapshot": {"snapshot": {**on_box, "alias": "snap"}},
        "RollbackSandbox": {**on_box, "snapshot_id": "snap"},
        "DeleteSnapshot": {"snapshot_id": "snap"},
        "CreatePolicy": {"policy": {"name": "web"}},
        "UpdatePolicy": {"name": "web", "policy": {"description": "d"}},
        "DeletePolicy": {"name": "web"},
        "CreateSecret": {"secret": SECRET},
        "RotateSecret": {"name": "key", "value": "other"},
        "DeleteSecret": {"name": "key"},
        "SetNetworkPolicy": {**on_box, "network_policy": {"allow": ["a.com"]}},
        "EditNetworkPolicy": {**on_box, "revoke": ["a.com"]},
        "SetSecrets": on_box,
        "UpdateQuota": {"project_id": "a", "quota": {"limits": {"vcpus": 9}}},
        "PurgeSandboxes": {"labels": {"a": "1"}},
        "CreateProcess": {**on_box, "process": {"argv": ["true"]}},
        "CreateSession": {**on_box, "process_id": run.process.id},
        "RenewSession": {"session_id": run.session.id},
        "DeleteSession": {"session_id": run.session.id},
        "DeleteSandbox": on_box,
        "DeleteSandboxReport": on_box,
        "PurgeSandboxReports": {"labels": {"a": "1"}},
        **{f"{verb}Vmm": {"name": "qemu-7.2"} for verb in ("Retire", "Reinstate")},
        **{
            f"{verb}Worker": {"worker_id": gone.id}
            for verb in ("Cordon", "Drain", "Uncordon", "Delete")
        },
    }
    mutations = {n for n, (m, _) in METHODS.items() if "request_id" in m.input_type.fields_by_name}
    # Those need a worker that builds, and are repeated in the tests of templates.
    assert set(requests) == {
        name for name in mutations if METHODS[name][0].containing_service.name != "TemplateService"
    }

    async def outcome(method):
        answer = await getattr(api, method)(**requests[method], request_id=method)
        if hasattr(answer, "done"):
            result = await api.result(answer)
            return answer.name, re.sub(r'token: ".*"', "", str(result))
        # Each answer has a fresh token.
        if hasattr(session := getattr(answer, "session", answer), "token"):
            session.ClearField("token")
        return answer

    for method in requests:
        assert await outcome(method) == await outcome(method), method
        error = await refusal(api.CreatePolicy(policy={"name": "else"}, request_id=method))
        assert (error.reason, error.field) == (Reason.REQUEST_ID_REUSED, "request_id")
    assert len(worker.boots) == 6


async def test_a_request_id_holds_across_races_and_restarts_for_its_own_caller(world, api):
    racing = await asyncio.gather(*(api.CreateSandbox(request_id="r") for _ in range(5)))
    await api.result(racing[0])
    await world.restart()
    later = await api.CreateSandbox(request_id="r")
    assert {operation.name for operation in racing} == {later.name}
    assert await api.ids() == [unpack(later.response).id]
    changed = api.CreateSandbox(sandbox={"alias": "dev"}, request_id="r")
    assert (await refusal(changed)).reason is Reason.REQUEST_ID_REUSED
    assert (await world.caller(key="key_b").CreateSandbox(request_id="r")).name != later.name


async def test_a_refused_request_can_be_repeated_with_its_id(world, api, worker):
    worker.capacity.sandboxes = 1
    await world.report()
    holder = await api.create()
    await refusal(api.CreateSandbox(request_id="r"))
    await api.do("delete", holder)
    assert (await api.result(api.CreateSandbox(request_id="r"))).ready
