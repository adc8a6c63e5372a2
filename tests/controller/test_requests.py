"""Bad input, updates and lists."""

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common import commands, fields
from sandmesh_common.errors import Reason
from tests.controller.world import refusal
from tests.support.databases import on_both

pytestmark = on_both

BAD_SANDBOXES = [
    ({"template": "nope"}, "template"),
    ({"snapshot": "nope"}, "snapshot"),
    ({"template": "base", "snapshot": "nope"}, "snapshot"),
    *(
        ({"resources": {amount: value}}, f"resources.{amount}")
        for amount in ("vcpus", "memory_mib", "disk_mib")
        for value in (0, -1, 2**31 - 1)
    ),
    *(({"alias": alias}, "alias") for alias in ("a b", "../x", "a\n", "sbx_1", "é", "a" * 64)),
    *(({"labels": {key: ""}}, "labels") for key in ("", "a=b", 'a"', "a\n", "a" * 64)),
    ({"labels": {str(n): "" for n in range(fields.MAX_LABELS + 1)}}, "labels"),
    ({"labels": {"a": "\x1b[2J"}}, "labels[a]"),
    ({"labels": {"a": "x" * 257}}, "labels[a]"),
    *(({"env": env}, "env") for env in ({"": ""}, {"A=B": ""}, {"A": "\0"}, {"A": "é" * 70_000})),
    ({"isolation": 9}, "isolation"),
    ({"lifecycle": {"idle_action": 9}}, "lifecycle.idle_action"),
    ({"lifecycle": {"idle_timeout": {}}}, "lifecycle.idle_timeout"),
    ({"lifecycle": {"ttl": {"seconds": -1}}}, "lifecycle.ttl"),
    ({"lifecycle": {"ttl": {"seconds": 2**62}}}, "lifecycle.ttl"),
    ({"lifecycle": {"ttl": {"seconds": 9, "nanos": -1}}}, "lifecycle.ttl"),
    ({"lifecycle": {"expire_time": {"seconds": 1}}}, "lifecycle.expire_time"),
    ({"lifecycle": {"expire_time": {"seconds": 2**62}}}, "lifecycle.expire_time"),
    ({"network_policy": {"allow": ["a.com", "*"]}}, "network_policy.allow[1]"),
    ({"network_policy": {"name": "nope"}}, "network_policy.name"),
    ({"network_policy": {"name": "web", "allow": ["a.com"]}}, "network_policy.name"),
    ({"secrets": [{"secret": "nope"}]}, "secrets[0].secret"),
    ({"secrets": [{"secret": "a", "placeholder_env": "A B"}]}, "secrets[0].placeholder_env"),
]
BAD_PROCESSES = [
    ({}, "argv"),
    ({"argv": [""]}, "argv"),
    ({"argv": ["a", "\0"]}, "argv[1]"),
    ({"argv": ["a" * (128 << 10)]}, "argv[0]"),
    ({"argv": ["a" * 100_000] * 6}, "argv"),
    ({"argv": ["a"] * (commands.MAX_ARGUMENTS + 1)}, "argv"),
    ({"argv": ["a"], "env": {"=": ""}}, "env"),
    ({"argv": ["a"], "cwd": "/\0"}, "cwd"),
    ({"argv": ["a"], "user": "root\n"}, "user"),
    ({"argv": ["a"], "timeout": {"seconds": -1}}, "timeout"),
    ({"argv": ["a"], "terminal": {"rows": 70_000}}, "terminal.rows"),
]


async def test_a_bad_create_names_its_field_and_leaves_nothing(api, worker):
    for sandbox, field in BAD_SANDBOXES:
        error = await refusal(api.CreateSandbox(sandbox=sandbox, request_id="r"))
        assert (error.field, error.retry_after) == (f"sandbox.{field}", None)
        assert error.message.isprintable()
    assert (await api.ids(), worker.calls.total()) == ([], 0)
    assert not (await api.ListOperations()).operations
    stream = api.WatchEvents()
    assert (await stream.read()).sequence == 0
    stream.cancel()


async def test_other_bad_requests_name_their_field_and_change_nothing(api, worker):
    box = {"sandbox_id": await api.create()}
    before = await api.GetSandbox(**box)
    secret = {"name": "key", "value": "v", "hosts": ["a.com"]}
    for method, request, field in [
        *(("CreateProcess", {**box, "process": p}, f"process.{f}") for p, f in BAD_PROCESSES),
        ("CreateSandbox", {"capacity_timeout": {"seconds": 3601}}, "capacity_timeout"),
        ("CreateSandbox", {"request_id": "r" * 129}, "request_id"),
        ("GetSandbox", {}, "sandbox_id"),
        ("GetSandbox", {"sandbox_id": "' OR 1=1 --\0"}, "sandbox_id"),
        ("ListSandboxes", {"page_size": -1}, "page_size"),
        ("ListSandboxes", {"page_token": "é"}, "page_token"),
        ("ListSandboxes", {"label": ["a", "=b"]}, "label[1]"),
        ("ListSandboxes", {"state": [0]}, "state[0]"),
        ("UpdateSandbox", {**box, "update_mask": {"paths": ["env"]}}, "update_mask"),
        ("UpdateSandbox", {**box, "update_mask": {"paths": ["life"]}}, "update_mask"),
        ("UpdateSandbox", {**box, "sandbox": {"resources": {"vcpus": 2}}}, "sandbox.resources"),
        ("UpdateSandbox", {**box, "sandbox": {"alias": "a", "labels": {"": ""}}}, "sandbox.labels"),
        ("PurgeSandboxes", {}, "labels"),
        ("ForkSandbox", {**box, "count": 0}, "count"),
        ("ForkSandbox", {**box, "count": 101}, "count"),
        ("ForkSandbox", {**box, "count": 2, "children": [{}]}, "count"),
        ("ForkSandbox", {**box, "children": [{}, {"env": {"": ""}}]}, "children[1].env"),
        ("UpdateSandbox", {**box, "sandbox": {"state": "STATE_PAUSED"}}, "sandbox.state"),
        ("EditNetworkPolicy", box, "allow"),
        ("ListEgressLog", {**box, "after_sequence": -1}, "after_sequence"),
        ("GetProcess", {**box, "process_id": "../x"}, "process_id"),
        ("CreateSession", box, "process_id"),
        ("GetOperation", {"name": "op_1"}, "name"),
        ("WaitOperation", {"name": "operations/x", "timeout": {"seconds": 601}}, "timeout"),
        ("CreateSnapshot", {}, "snapshot.sandbox_id"),
        ("CreatePolicy", {}, "policy.name"),
        ("CreateSecret", {"secret": secret | {"value": "a\r\nb"}}, "secret.value"),
        ("CreateSecret", {"secret": secret | {"hosts": []}}, "secret.hosts"),
        ("CreateSecret", {"secret": secret | {"header": "Host"}}, "secret.header"),
        ("UpdateQuota", {"quota": {"limits": {"vcpus": -1}}}, "quota.limits.vcpus"),
        ("GetTemplate", {}, "name"),
    ]:
        assert (await refusal(getattr(api, method)(**request))).field == field, method
    assert list((await api.ListSandboxes()).sandboxes) == [before]
    assert worker.calls.total() == 1


async def test_an_update_changes_what_it_names_and_respects_the_etag(api):
    await api.create(alias="taken")
    box = await api.create(alias="dev", labels={"a": "1"}, lifecycle={"wake_on_use": False})
    read = await api.GetSandbox(sandbox_id=box)
    read.labels["b"] = "2"
    await api.do("pause", box)
    updated = await api.UpdateSandbox(sandbox_id="dev", sandbox=read)
    assert (updated.labels, updated.lifecycle) == (read.labels, read.lifecycle)
    for call in (
        api.UpdateSandbox(sandbox_id=box, sandbox=read),
        api.DeleteSandbox(sandbox_id=box, etag=read.etag),
        api.SetNetworkPolicy(sandbox_id=box, etag=read.etag),
    ):
        assert (await refusal(call)).reason is Reason.ETAG_MISMATCH
    clash = await refusal(api.UpdateSandbox(sandbox_id=box, sandbox={"alias": "taken"}))
    assert (clash.reason, clash.field) == (Reason.ALREADY_EXISTS, "sandbox.alias")

    reset = await api.UpdateSandbox(sandbox_id=box, update_mask={"paths": ["alias", "lifecycle"]})
    assert (reset.alias, reset.lifecycle.wake_on_use, reset.labels) == ("", True, read.labels)


async def test_lists_filter_by_label_and_state_and_take_text_literally(api):
    values = ["1", "01", "%", "é \"'", ""]
    boxes = [await api.create(labels={"app.io/n": value}) for value in values]
    bare = await api.create()
    await api.do("suspend", bare)
    for box, value in zip(boxes, values, strict=True):
        assert await api.ids(label=[f"app.io/n={value}"]) == [box]
    assert await api.ids(label=["app.io/n"]) == boxes
    newest = {"label": ["app.io/n"], "newest_first": True}
    token = (await api.ListSandboxes(page_size=1, **newest)).next_page_token
    assert await api.ids(page_token=token, **newest) == boxes[-2::-1]
    assert await api.ids(label=["app.io/n=1", "app.io/n=01"]) == []
    assert await api.ids(state=[pb.STATE_SUSPENDED, pb.STATE_DELETED]) == [bare]


async def test_pages_skip_nothing_when_the_list_changes_or_is_large(api, monkeypatch):
    boxes = [await api.create() for _ in range(5)]
    page = await api.ListSandboxes(page_size=2)
    token = page.next_page_token
    await api.do("delete", boxes[0])
    assert await api.ids(page_token=token) == boxes[2:]
    assert not (await api.ListSandboxes(page_size=3, page_token=token)).next_page_token
    assert (await refusal(api.ids(page_token=token, label=["a"]))).field == "page_token"

    monkeypatch.setattr("sandmesh_controller.limits.MAX_PAGE_BYTES", 1)
    page = await api.ListSandboxes()
    assert await api.ids(page_token=page.next_page_token) == [boxes[2]]
