"""The native calls that one E2B request makes. The controller is a fake, to record them."""

import json

import pytest

from sandmesh.policy import compile_policy
from sandmesh.v1.network_pb2 import NetworkPolicy
from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_common.errors import ServiceError
from sandmesh_gateway.e2b import header_rules, network, network_updates
from sandmesh_gateway.e2b.bodies import parse


class FakeNetworkCalls:
    """Keeps each state that a sandbox passes through: its allowed hosts, and its headers."""

    def __init__(self):
        self.sandbox, self.values, self.states = Sandbox(id="sbx"), {}, []

    async def call(self, name, *, network_policy=None, secrets=(), **_):
        if name == "GetSandbox":
            return Sandbox.FromString(self.sandbox.SerializeToString())
        if name == "SetNetworkPolicy":
            rules = [rule.to_message() for rule in compile_policy(network_policy).rules]
            stored = NetworkPolicy(allow=network_policy.allow, effective_rules=rules)
            self.sandbox.network_policy.CopyFrom(stored)
        else:
            given = [each.inline for each in secrets]
            self.values = {each.header: each.value or self.values[each.header] for each in given}
            del self.sandbox.secrets[:]
            self.sandbox.secrets.extend(secrets)
            for each in self.sandbox.secrets:
                each.inline.ClearField("value")
        self.states.append((*self.sandbox.network_policy.allow, self.values))
        return None

    async def wait_for(self, operation, into):
        return into

    async def update(self, host, **headers):
        rules = {"a.test": [{"transform": {"headers": headers}}]}
        body = json.dumps({"allowOut": [host], "denyOut": ["0.0.0.0/0"], "rules": rules})
        self.states = []
        update = parse(network.NetworkUpdate, body.encode())
        await network_updates.apply(self, "sbx", update, may_write=True)
        return self.states


async def test_a_header_is_sent_only_under_the_policy_that_came_with_it():
    fake = FakeNetworkCalls()
    await fake.update("b.test", kept="k", changed="old", dropped="d")
    assert await fake.update("a.test", kept=header_rules.HIDDEN, changed="new") == [
        ("b.test", {"kept": "k"}),
        ("a.test", {"kept": "k"}),
        ("a.test", {"kept": "k", "changed": "new"}),
    ]


async def test_neither_a_rotation_nor_a_bad_rule_leaves_a_sandbox_without_its_header():
    fake = FakeNetworkCalls()
    await fake.update("a.test", key="old")
    states = await fake.update("a.test", key="new")
    assert [headers for _, headers in states] == [{"key": "old"}, {"key": "new"}]
    with pytest.raises(ServiceError, match="port"):
        await fake.update("a.test:0")
    assert fake.states == []
