"""A real guest that is rolled back to a time when it had a rule and a secret."""

import pytest

from sandmesh_checks.harness.guests import (
    CURL,
    attempt,
    denials,
    log_position,
    python_argv,
    run,
    wait_for_output,
)
from sandmesh_checks.harness.internet.layout import BANNER, BLOCKED_ORIGIN, SPEAKER
from sandmesh_checks.harness.waiting import wait_until
from tests.proxy.test_guest_network import HAMMER
from tests.proxy.test_guest_tools import token

__all__ = ["token"]


@pytest.mark.slow
def test_a_rollback_brings_back_no_rule_pin_flow_or_secret_and_keeps_the_log(
    online_client, box, token, internet
):
    refs = "https://git.test/org/granted.git/info/refs?service=git-upload-pack"
    status = f"{CURL} --output /dev/null --write-out '%{{http_code}}' '{refs}'"
    pinned = f"head -n 1 < /dev/tcp/{SPEAKER}/22"
    box.set_policy(allow=["git.test", "db.test:22", "allowed.test", f"{BLOCKED_ORIGIN}:123 udp"])
    box.set_secrets([token])
    run(box, "getent ahostsv4 db.test")
    assert (run(box, status), run(box, pinned)) == ("200", BANNER.decode())
    download = box.start("curl --silent --no-buffer https://allowed.test/drip/100000")
    hammer = box.start(python_argv(HAMMER))
    wait_for_output(download, b"drip")
    wait_until(lambda: internet.seen(kind="udp"), "the first packets")
    point = box.snapshot()
    try:
        box.rollback(point)
        assert (run(box, status), run(box, pinned)) == ("200", BANNER.decode())

        box.set_policy(allow=["git.test"])
        box.set_secrets([])
        attempt(box, "getent ahostsv4 since.test")
        log, start = box.egress_log(), log_position(box)
        internet.reset()
        box.rollback(point)
        assert run(box, status) == "401"
        assert attempt(box, pinned).exit_code != 0
        assert attempt(box, "printenv GIT_TOKEN").exit_code == 1
        assert {(BLOCKED_ORIGIN, 123, "no_rule")} <= denials(box, start)
        assert (internet.packets(BLOCKED_ORIGIN), internet.packets(SPEAKER)) == (0, 0)
        assert {seen.name for seen in internet.seen(kind="http")} == {"git.test"}
        assert "since.test" in {entry.host for entry in log}
        assert box.egress_log()[: len(log)] == log
    finally:
        download.kill()
        hammer.kill()
        online_client.snapshots.delete(point.id)
