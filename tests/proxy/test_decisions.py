"""The cache of decisions changes none of them."""

import itertools

from hypothesis import given, settings

from sandmesh.policy import compile_policy
from sandmesh_egress.proxy.decisions import CachedPolicy
from tests.policy.strategies import PORTS, compiles, policies

HOSTS = ["a", "b", "a.a", "a.b", "b.ab"]
PATHS = ["/", "/a", "/a/b/c", "/ab", "/x/../a", "/a/..%2Fb"]


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(policies.filter(compiles))
def test_cached_decisions_are_the_policys_own(written):
    policy = compile_policy(written)
    cached = CachedPolicy(policy)
    for tls, *request in itertools.product([True, False], HOSTS, PORTS, ["GET", "PUT"], PATHS):
        assert cached.decide_request(*request, tls=tls) == policy.decide_request(*request, tls=tls)
