"""Here and not in `tests/e2b`, since this folder's stack is the one with a test internet."""

from contextlib import closing

import pytest

from tests.e2b.sdk_process import VERSIONS, Sdk, e2b_variables
from tests.proxy.test_guest_tools import find_in_files


def test_rules_from_the_e2b_sdk_are_enforced(online_stack, internet):
    with closing(Sdk(e2b_variables(online_stack), VERSIONS[-1], "sync")) as sdk:
        sdk.play("only_the_allowed_site_answers")
    assert internet.seen(name="allowed.test")


@pytest.mark.slow
def test_header_rules_reach_their_site_and_no_file(online_stack, internet):
    with closing(Sdk(e2b_variables(online_stack), VERSIONS[-1], "sync")) as sdk:
        sdk.play("header_rules_follow_a_sandbox")
    first, second = ("Bearer rule-token-1", "1"), ("Bearer rule-token-2", "1")
    assert {
        seen.path.partition("?")[2]: (seen.headers["authorization"], seen.headers.get("x-debug"))
        for seen in internet.seen(kind="http")
    } == {
        "created": first,
        "elsewhere": ("mine", None),
        "resumed": first,
        "forked": first,
        "updated": second,
        "cleared": ("mine", None),
    }
    # The names of the secrets are stored in the clear, which shows that the search works.
    folders = (online_stack.home, online_stack.settings.run_dir)
    assert find_in_files(folders, {b"rule-token-1", b"rule-token-2", b"e2b-rule-"}) == {
        b"e2b-rule-"
    }
