"""Rules for every port of an address, in a fleet that still has older workers."""

from sandmesh_common.errors import Reason
from tests.controller.world import refusal

POLICY = {"allow": ["203.0.113.7:*"]}


async def assert_too_old(call):
    error = await refusal(call)
    assert error.reason is Reason.NO_SUITABLE_WORKER
    assert "too old to allow every port" in error.message


async def test_only_a_new_worker_is_given_such_a_sandbox(world, api, worker):
    worker.protocol = 4
    await world.report()
    await assert_too_old(api.create(network_policy=POLICY))
    newer = await world.add_worker()
    assert {await api.create(network_policy=POLICY) for _ in range(3)} == set(newer.machines)


async def test_a_sandbox_on_an_old_worker_keeps_its_policy(world, api, worker):
    await api.CreatePolicy(policy={"name": "shared", "network_policy": {"allow": ["a.example"]}})
    box = await api.create(network_policy={"name": "shared"})
    rolled_back = await api.create(network_policy=POLICY)
    worker.protocol = 4
    await world.report()
    await assert_too_old(api.SetNetworkPolicy(sandbox_id=box, network_policy=POLICY))
    await assert_too_old(api.EditNetworkPolicy(sandbox_id=box, **POLICY))
    await assert_too_old(api.UpdatePolicy(name="shared", policy={"network_policy": POLICY}))
    await assert_too_old(api.do("restart", rolled_back))
    (rule,) = (await api.GetSandbox(sandbox_id=box)).network_policy.effective_rules
    assert rule.text == "a.example"
