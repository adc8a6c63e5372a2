"""Both clients, against a real stack and real VMs."""

import asyncio
import dataclasses
import hashlib
import itertools
import os
import signal
from datetime import UTC, datetime

import pytest

import sandmesh
from tests.sdk.blocking import open_client


@pytest.fixture
def either_client(stack, kind):
    with open_client(kind, stack.url, stack.api_key) as client:
        yield client


@pytest.fixture
def box(either_client, shared_box):
    return either_client.get(shared_box.id)


def read_until(chunks, wanted):
    seen = b""
    for chunk in chunks:
        if wanted in (seen := seen + chunk.data):
            return seen
    raise AssertionError(f"{wanted!r} is not in {seen!r}")


def test_a_string_runs_in_bash_with_its_options(box):
    script = '[[ -n $BASH ]] && echo $GREETING $X $PWD $UID; printf "\\0\\377" >&2; exit 7'
    result = box.run(script, cwd="/tmp", env={"X": "a'b"}, user="root")
    assert result == sandmesh.Result("exited", 7, b"hello a'b /tmp 0\n", b"\0\xff", False)


def test_input_arrives_whole_and_ends(box):
    data = os.urandom(300_000)
    assert box.run(["sha256sum"], stdin=data).text.split()[0] == hashlib.sha256(data).hexdigest()
    assert box.run(["cat"]).stdout == b""
    assert box.run(["head", "-c1"], stdin=data).stdout == data[:1]


def test_a_timeout_is_an_outcome(box):
    result = box.run(["sleep", "300"], timeout=0.2)
    assert (result.outcome, result.exit_code) == ("timed_out", None)


def test_a_command_that_cannot_start_is_an_error_naming_the_cause(box):
    with pytest.raises(sandmesh.ProcessStartError, match="no-such-program"):
        box.run(["no-such-program"])
    with pytest.raises(sandmesh.ProcessStartError, match="/no/such/folder"):
        box.run("true", cwd="/no/such/folder")


def test_a_terminal_takes_input_and_a_new_size(box):
    process = box.start("stty size; read; stty size; exec sleep 300", pty=(30, 100))
    read_until(process.output(), b"30 100")
    process.resize(40, 120)
    process.write("\n")
    read_until(process.output(), b"40 120")
    process.signal(signal.SIGTERM)
    result = process.wait()
    assert (result.outcome, result.signal) == ("signaled", 15)
    with pytest.raises(sandmesh.StateError):
        process.write("late")


def test_another_handle_finds_a_command_and_reads_from_an_offset(box):
    started = box.start("printf abcdef; exec sleep 300")
    read_until(started.output(), b"abcdef")
    assert started.id in [each.id for each in box.processes()]
    found = box.process(started.id)
    assert b"".join(chunk.data for chunk in found.output(2, follow=False)) == b"cdef"
    found.kill()
    assert started.wait().signal == 9
    assert found.refresh().outcome.kind == "signaled"


def test_an_update_changes_only_what_it_names(box):
    before = box.update(labels={"a": "1"}, ttl=3600, idle_timeout=1200)
    assert before.lifecycle.expire_time > datetime.now(UTC)
    after = box.update(ttl=None, etag=before.etag)
    assert after.labels == {"a": "1"}
    assert after.lifecycle == sandmesh.Lifecycle(1200, "suspend", True, None)
    with pytest.raises(sandmesh.ConflictError):
        box.update(labels={}, etag=before.etag)


def test_a_limit_on_running_is_set_and_removed(box):
    limited = box.update(run_timeout=600, delete_on_run_timeout=True).lifecycle
    assert (limited.run_timeout, limited.delete_on_run_timeout) == (600, True)
    assert limited.run_end_time > datetime.now(UTC)
    free = box.update(run_timeout=None, delete_on_run_timeout=False).lifecycle
    assert (free.run_timeout, free.run_end_time) == (None, None)


def test_rules_change_singly_or_all_at_once(box):
    rule = sandmesh.Rule(host="b.example", mode="passthrough")
    box.set_policy(allow=["a.example"], rules=[rule])
    box.allow("db.example:5432")
    box.revoke("a.example")
    with pytest.raises(sandmesh.InvalidArgumentError) as caught:
        box.set_policy(allow=["ok.example", "not a rule"])
    assert caught.value.field.endswith("allow[1]")
    promised = {each.host: each.guarantee for each in box.refresh().network_policy.effective_rules}
    assert promised == {"b.example": "tls_name", "db.example": "address_and_port"}
    box.set_policy()
    assert box.info.network_policy == sandmesh.NetworkPolicy()


def test_a_refused_create_names_the_field(either_client, job):
    with pytest.raises(sandmesh.InvalidArgumentError) as caught:
        either_client.create(vcpus=0, labels={"job": job})
    assert caught.value.field.endswith("vcpus")
    assert either_client.list(labels={"job": job}) == []


def test_a_key_cannot_manage_keys(either_client):
    with pytest.raises((sandmesh.PermissionDeniedError, sandmesh.AuthenticationError)) as caught:
        either_client.keys.list()
    assert caught.value.reason == "WRONG_TOKEN_KIND"


def test_the_project_lists_its_events_and_operations(either_client, shared_box):
    events = either_client.events(sandbox_id=shared_box.id, after_sequence=0)
    assert [event.state for event in itertools.islice(events, 2)] == ["pending", "running"]
    first = either_client.operations.list(sandbox_id=shared_box.id)[0]
    assert (first.verb, first.done, first.failure) == ("create", True, None)


async def test_an_asyncio_job_parks_forks_and_cleans_up(stack, job):
    async with sandmesh.AsyncClient(stack.url, stack.api_key) as client:
        async with client.create(labels={"job": job}) as box:
            process = await box.start("read line; echo got $line")
            await box.suspend()
            assert await box.state == "suspended"
            await box.wake()
            [child] = await box.fork(children=[sandmesh.ForkChild(labels={"role": "child"})])
            copy = await child.process(process.id)
            await asyncio.gather(process.write("parent\n"), copy.write("child\n"))
            results = await asyncio.gather(process.wait(), copy.wait())
            assert [result.text for result in results] == ["got parent\n", "got child\n"]
        assert await client.list(labels={"job": job, "role": None}) == [child]
        assert await client.purge(labels={"job": job}) == [child.id]


def test_a_reader_loses_nothing_when_the_gateway_is_killed(stack, shared_box):
    process = shared_box.start("seq 1000; read; seq 1001 2000")
    chunks = process.output()
    first = next(chunks).data
    stack.kill("gateway")
    process.write("\n")
    assert (first + b"".join(chunk.data for chunk in chunks)).split() == [
        b"%d" % number for number in range(1, 2001)
    ]
    stack.wait_healthy()


def test_a_rule_that_is_added_to_a_named_policy_is_refused_and_not_dropped(client):
    client.policies.create("open-web", allow_public=True, deny=["a.example"])
    try:
        with client.create(policy="open-web") as box:
            named = box.info.network_policy
            box.set_policy(policy=named)
            with pytest.raises(sandmesh.InvalidArgumentError):
                box.set_policy(policy=dataclasses.replace(named, deny=["b.example"]))
    finally:
        client.policies.delete("open-web")
