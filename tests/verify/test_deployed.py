"""`sandmesh verify --deployed`. Its network checks are tested with the proxy."""

from tests.verify.commands import log_in, only, verify, with_outcome


def test_it_runs_what_the_api_allows_names_the_rest_and_removes_what_it_made(
    stack, client, operator, tmp_path
):
    (worker,) = client.workers.list()
    chosen = only(
        "mounts", "vmm-uid", "network", "forgery", "projects", "template", "killed-service"
    )
    with client.create() as bystander:
        before = client.list(), operator.projects.list()
        keys_before = {key.id: key.expire_time for key in operator.keys.list()}

        status, report = verify(stack, "--deployed", *chosen, env=log_in(stack, tmp_path))

        assert (client.list(), operator.projects.list()) == before
        # A key of another test may expire meanwhile.
        lasting = {key_id for key_id, expiry in keys_before.items() if expiry is None}
        assert lasting <= {key.id for key in operator.keys.list()} <= keys_before.keys()
        assert bystander.state == "running"
    assert (status, with_outcome(report, "failed"), report["errors"]) == (0, {}, [])
    counts = {name: (b["passed"], b["not_tested"]) for name, b in report["boundaries"].items()}
    assert counts == {"vm": (1, 1), "network": (0, 6), "authority": (1, 1), "lifecycle": (1, 1)}
    assert "--allowed-site" in with_outcome(report, "not_tested")["deny-all"]
    assert {check["worker"] for check in report["boundaries"]["vm"]["checks"]} == {worker.id}


def test_a_run_that_could_test_nothing_does_not_pass(stack, tmp_path):
    status, report = verify(stack, "--deployed", *only("network"), env=log_in(stack, tmp_path))
    assert (status, report["passed"], with_outcome(report, "failed")) == (1, False, {})


def test_it_needs_an_operator(stack, operator, tmp_path):
    password = "a password of some length"
    user = operator.users.create("not-an-operator", password=password, role="admin")
    try:
        env = log_in(stack, tmp_path, "-u", user.username, password=password)
        ran = stack.cli("verify", "--deployed", env=env)
    finally:
        operator.users.delete(user.id)
    assert (ran.returncode, ran.stdout) == (1, "")
    assert "log in as an operator" in ran.stderr
