"""The package's names, and the values that cross it."""

import dataclasses
import importlib
import pickle
import pkgutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest
from google.protobuf import descriptor_pool, message_factory
from hypothesis import given
from hypothesis import strategies as st

import sandmesh
import sandmesh.v1
from sandmesh import errors, records
from sandmesh._convert import to_record
from sandmesh._output import Cursor
from sandmesh.v1 import sandboxes_pb2
from tests.sdk.fake_gateway import chunk

MESSAGE_NAMES = {
    "SandboxInfo": "Sandbox",
    "ProcessInfo": "Process",
    "ShellInfo": "Shell",
    "Rule": "NetworkRule",
    "VmmRetirement": "RetireVmmResponse",
    "Pruned": "PruneWorkerResponse",
}
CLIENT_ONLY = {"CellResult", "Execution", "Chunk", "Result", "Failure", "Operation"}


def modules_loaded_by(code):
    script = f"import sys\n{code}\nprint(*sys.modules, file=sys.stderr)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    return set(done.stderr.decode().split())


def test_the_blocking_client_is_current():
    subprocess.run([sys.executable, "-m", "scripts.generate_sync_client", "--check"], check=True)


def test_the_package_and_its_help_load_nothing_heavy():
    heavy = {"grpc", "google.protobuf", "rich", "sandmesh_local", "sandmesh_common"}
    help_for = "from sandmesh.cli import main; main({})".format
    assert not modules_loaded_by(help_for(["--help"])) & (heavy | {"typer"})
    assert not modules_loaded_by(help_for(["run", "--help"])) & heavy


def test_every_record_and_error_is_exported():
    defined = {
        name
        for module in (records, errors)
        for name, value in vars(module).items()
        if isinstance(value, type) and value.__module__.startswith(module.__name__)
    }
    assert defined <= set(sandmesh.__all__)
    assert [getattr(sandmesh, name).__name__ for name in sandmesh.__all__] == sandmesh.__all__


def test_every_record_can_be_read_from_its_message():
    for module in pkgutil.iter_modules(sandmesh.v1.__path__):
        importlib.import_module(f"sandmesh.v1.{module.name}")
    for name, kind in vars(records).items():
        if dataclasses.is_dataclass(kind) and name not in CLIENT_ONLY:
            full_name = f"sandmesh.v1.{MESSAGE_NAMES.get(name, name)}"
            descriptor = descriptor_pool.Default().FindMessageTypeByName(full_name)
            assert isinstance(to_record(kind, message_factory.GetMessageClass(descriptor)()), kind)


def test_a_state_from_a_newer_server_is_unknown():
    assert to_record(records.SandboxInfo, sandboxes_pb2.Sandbox(state=99)).state == "unknown"


def test_an_error_crosses_processes_whole():
    error = errors.CapacityError("full", reason="DISK_FULL", field="x", retry_after=2)
    assert vars(pickle.loads(pickle.dumps(error))) == vars(error)


def test_every_create_option_reaches_the_request(gateway, fake_client):
    rule = sandmesh.Rule(host="a.example", ports=[8443], mode="passthrough")
    info = fake_client.create(
        "base",
        alias="a",
        cold=True,
        offline=False,
        disk_mib_per_second=1,
        disk_operations_per_second=20,
        network_mib_per_second=3,
        vcpus=2,
        memory_mib=256,
        disk_mib=0,
        env={"TOKEN": "hunter2"},
        labels={"job": "42"},
        allow="one.example",
        deny=["two.example"],
        rules=[rule, {"cidr": "203.0.113.0/24", "action": "DENY"}],
        allow_public=True,
        secrets=["s", sandmesh.SecretAttachment("t", placeholder_env="T")],
        idle_timeout=timedelta(minutes=1),
        idle_action="pause",
        wake_on_use=False,
        expire_time=datetime(2040, 1, 1, tzinfo=UTC),
        require_kvm=True,
        capacity_timeout=1.5,
    ).info
    [request] = gateway.calls["CreateSandbox"]
    assert request.capacity_timeout.ToMilliseconds() == 1500
    assert request.sandbox.resources.HasField("disk_mib")
    assert (info.template, info.alias, info.isolation) == ("base", "a", "kvm")
    assert (info.cold, request.sandbox.HasField("offline")) == (True, True)
    assert info.rate_limits == sandmesh.RateLimits(1, 20, 3)
    assert (info.env, info.labels) == ({"TOKEN": "hunter2"}, {"job": "42"})
    assert info.resources == sandmesh.Resources(2, 256, 0)
    assert info.lifecycle == sandmesh.Lifecycle(
        60, "pause", False, datetime(2040, 1, 1, tzinfo=UTC)
    )
    assert info.network_policy == sandmesh.NetworkPolicy(
        allow=("one.example",),
        deny=("two.example",),
        rules=(
            dataclasses.replace(rule, ports=(8443,)),
            sandmesh.Rule(cidr="203.0.113.0/24", action="deny"),
        ),
        allow_public=True,
    )
    assert [(use.secret, use.placeholder_env) for use in info.secrets] == [("s", ""), ("t", "T")]
    assert "hunter2" not in repr(info)


def test_no_rules_means_the_default_policy_and_empty_rules_mean_deny_all(gateway, fake_client):
    fake_client.create()
    fake_client.create(allow=[])
    stated = [call.sandbox.HasField("network_policy") for call in gateway.calls["CreateSandbox"]]
    assert stated == [False, True]


@pytest.mark.parametrize(
    ("options", "field"),
    [
        ({"vcpus": 1 << 40}, "resources.vcpus"),
        ({"memory_mib": "1g"}, "resources.memory_mib"),
        ({"env": {"PORT": 80}}, "env"),
        ({"labels": ["a=b"]}, "labels"),
        ({"alias": "\udcff"}, "alias"),
        ({"idle_action": "sleep"}, "lifecycle.idle_action"),
        ({"ttl": float("nan")}, "lifecycle.ttl"),
        ({"ttl": float("inf")}, "lifecycle.ttl"),
        ({"expire_time": datetime(2040, 1, 1)}, "lifecycle.expire_time"),
        ({"ttl": 1, "expire_time": datetime(2040, 1, 1, tzinfo=UTC)}, "lifecycle.expire_time"),
        ({"rules": [{"host": "a.example", "path": "/x"}]}, "rules[0].path"),
        ({"rules": [{"host": "a.example", "cidr": "203.0.113.0/24"}]}, "rules[0].cidr"),
    ],
)
def test_a_value_that_cannot_be_sent_is_refused_by_name(gateway, options, field):
    with sandmesh.Client() as client, pytest.raises(sandmesh.InvalidArgumentError) as caught:
        client.create(**options)
    assert caught.value.field == field
    assert not gateway.calls


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20))))
def test_a_cursor_accounts_for_every_byte_once(pieces):
    log, cursor, position = bytes(range(80)), Cursor(0), 0
    for offset, size in pieces:
        if piece := cursor.advance(chunk(offset, log[offset : offset + size])):
            assert piece.offset == position + piece.gap
            position = piece.offset + len(piece.data)
            assert piece.data == log[piece.offset : position]
    last = cursor.unreported_gap()
    assert position + (last.gap if last else 0) == max(map(sum, pieces), default=0)
