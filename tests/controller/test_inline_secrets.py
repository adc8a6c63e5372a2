"""Secrets that belong to one sandbox."""

import pytest
import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.base import Base
from sandmesh_controller.db.sandbox_models import Sandbox
from tests.controller.world import refusal, until

VALUE = "sk-inline-7c1e"


def inline(name="key", **fields):
    return {"secret": name, "inline": {"value": VALUE, "hosts": ["api.example"]} | fields}


def values(worker, box):
    return [each.value for each in worker.machines[box].egress.credentials]


async def sealed(world):
    found = sa.select(Sandbox.id).where(Sandbox.sealed_secrets.is_not(None))
    return await world.controller.db.read(lambda tx: set(tx.sql.scalars(found)))


async def test_the_value_reaches_the_worker_and_no_answer_or_clear_column(world, api, worker):
    box = await api.create(secrets=[inline()])
    await api.do("suspend", box)
    answers = [await api.do("wake", box), await api.ListOperations(), await api.ListSandboxes()]
    (credential,) = worker.machines[box].egress.credentials
    assert (credential.value, credential.hosts) == (VALUE, ["api.example"])
    assert answers[0].secrets[0].inline.hosts == ["api.example"]
    assert not (await api.ListSecrets()).secrets

    def dump(tx):
        return repr([tx.sql.execute(each.select()).all() for each in Base.metadata.sorted_tables])

    for shown in (*answers, credential.attachment):
        assert VALUE.encode() not in shown.SerializeToString()
    stored = await world.controller.db.read(dump)
    assert ("api.example" in stored, VALUE in stored) == (True, False)


async def test_what_was_read_can_be_sent_back_but_not_to_another_host(api, worker):
    await api.CreateSecret(secret={"name": "shared", "value": "other", "hosts": ["b.example"]})
    box = await api.create(secrets=[inline()])
    (read,) = (await api.GetSandbox(sandbox_id=box)).secrets
    await api.result(api.SetSecrets(sandbox_id=box, secrets=[read, {"secret": "shared"}]))
    assert values(worker, box) == [VALUE, "other"]
    assert [each.inline for each in worker.machines[box].egress.credentials] == [True, False]
    for changed in ({"hosts": ["b.example"]}, {"header": "X-Echoed"}, {"name": "shared"}):
        error = await refusal(api.SetSecrets(sandbox_id=box, secrets=[inline(value="", **changed)]))
        assert error.field == "secrets[0].inline.value"
    assert values(worker, box) == [VALUE, "other"]


async def test_it_needs_the_policy_scope_and_a_fork_gets_it_on_request(world, api, worker):
    call = world.caller(scopes="write").CreateSandbox(sandbox={"secrets": [inline()]})
    assert (await refusal(call)).reason is Reason.MISSING_SCOPE
    parent = await api.create(secrets=[inline()])
    for inherit, expected in ((False, []), (True, [VALUE])):
        (child,) = (await api.do("fork", parent, inherit_secrets=inherit)).results
        assert values(worker, child.sandbox.id) == expected


async def test_it_is_gone_with_its_sandbox_even_while_the_worker_is_silent(world, api, worker):
    lifecycle = {"run_timeout": {"seconds": 10}, "delete_on_run_timeout": True}
    deleted, detached = [await api.create(secrets=[inline()]) for _ in range(2)]
    timed = await api.create(secrets=[inline()], lifecycle=lifecycle)
    with pytest.raises(ServiceError, match="nowhere"):
        await api.create(secrets=[inline()], network_policy={"name": "nowhere"})
    assert await sealed(world) == {deleted, detached, timed}
    await api.result(api.SetSecrets(sandbox_id=detached))
    worker.hold("DeleteSandbox")
    await api.DeleteSandbox(sandbox_id=deleted)
    await world.jump(11)
    await until(lambda: worker.calls["DeleteSandbox"] == 2)
    assert await sealed(world) == set()
    worker.let_go("DeleteSandbox")


async def test_a_bad_one_is_refused_without_its_value(api):
    for secrets, field in (
        ([inline(value=f"{VALUE}\r\nx: y")], "inline.value"),
        ([inline(hosts=[])], "inline.hosts"),
        ([inline(header="Host")], "inline.header"),
        ([inline(), {"secret": "key"}], "secret"),
    ):
        error = await refusal(api.CreateSandbox(sandbox={"secrets": secrets}))
        assert (error.field, VALUE in error.message) == (f"sandbox.secrets[0].{field}", False)
