"""How a task's files become a size, a policy, and a VM with or without Docker."""

import json
import os

import pytest

from sandmesh import InvalidArgumentError, NetworkPolicy
from sandmesh.providers.contexts import content_name
from sandmesh.providers.docker import lay_out, progress
from sandmesh.providers.inspect_config import SandmeshConfig, plan_for
from sandmesh.providers.plans import NO_NETWORK, PUBLIC, Size, images_to_pull
from tests.providers.files import write_files

INTERNAL = {"networks": {"in": {"internal": True}, "out": None}}


@pytest.fixture
def plan(tmp_path):
    def make(default=None, other=None, top=None, metadata=None, **config):
        services = {"default": {"image": "app", **(default or {})}}
        services |= {"other": {"image": "db", **other}} if other is not None else {}
        (tmp_path / "compose.yaml").write_text(json.dumps({"services": services, **(top or {})}))
        return plan_for(SandmeshConfig(file=f"{tmp_path}/compose.yaml", **config), metadata or {})

    return make


def test_an_image_or_a_dockerfile_has_no_network_unless_it_is_given_rules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert plan_for(SandmeshConfig.from_text(None), {}).size == Size(None, None, None)
    write_files(tmp_path, {"Dockerfile": "FROM a", "gpu.Dockerfile": "FROM b"})
    texts = (None, "gpu.Dockerfile", "python:3.13")
    plans = [plan_for(SandmeshConfig.from_text(text), {}) for text in texts]
    assert [(each.policy, each.docker) for each in plans] == [(NO_NETWORK, False)] * 3
    assert [[b.dockerfile for b in each.builds.values()] for each in plans] == [
        ["FROM a"],
        ["FROM b"],
        [],
    ]
    allowing = plan_for(SandmeshConfig(image="app", allow=["a.example"]), {})
    assert allowing.policy == NetworkPolicy(allow=("a.example",))
    with pytest.raises(InvalidArgumentError, match=r"cannot read .*absent\.yaml"):
        plan_for(SandmeshConfig.from_text("absent.yaml"), {})


@pytest.mark.parametrize(
    ("default", "other", "expected"),
    [
        ({}, None, PUBLIC),
        ({"network_mode": "none"}, None, NO_NETWORK),
        ({"networks": ["in"]}, None, NO_NETWORK),
        ({"networks": ["in"]}, {"networks": ["in"]}, NO_NETWORK),
        ({"network_mode": "none"}, {"network_mode": "service:default"}, NO_NETWORK),
        ({"networks": ["in"]}, {"networks": ["in", "out"]}, PUBLIC),
    ],
)
def test_the_policy_is_open_only_if_a_service_has_a_way_out(plan, default, other, expected):
    assert plan(default, other, INTERNAL).policy == expected


def test_an_allowlist_narrows_a_network_and_never_opens_one(plan):
    kubernetes = {"x-inspect_k8s_sandbox": {"allow_domains": ["k.example"]}}
    own = kubernetes | {"x-sandmesh": {"allow": ["own.example"]}}
    assert plan(top=kubernetes).policy.allow == ("k.example",)
    assert plan(top=own).policy.allow == ("own.example",)
    assert plan(top=own, allow=[]).policy == NO_NETWORK
    assert plan({"network_mode": "none"}, top=kubernetes).policy == NO_NETWORK
    with pytest.raises(InvalidArgumentError, match="no service has a network"):
        plan({"network_mode": "none"}, top=own)


def test_a_list_of_rules_that_is_left_blank_allows_nothing(plan):
    blank = plan(top={"x-sandmesh": {"allow": None, "build_allow": None}})
    assert (blank.policy, blank.build_policy) == (NO_NETWORK, NO_NETWORK)


def test_an_included_files_rules_hold(plan, tmp_path):
    write_files(tmp_path, {"rules.yaml": "x-sandmesh: {allow: []}"})
    assert plan(top={"include": ["rules.yaml"], "x-sandmesh": {"vcpus": 2}}).policy == NO_NETWORK


@pytest.mark.parametrize(
    ("own", "included"),
    [
        ({"x-sandmesh": {"allow": []}}, "x-sandmesh: {allow: [b.example]}"),
        ({"x-sandmesh": {"build_allow": []}}, "x-sandmesh: {build_allow: [b.example]}"),
        ({"x-inspect_k8s_sandbox": {"allow_domains": []}}, "x-sandmesh: {allow: [b.example]}"),
    ],
)
def test_an_included_file_cannot_widen_a_tasks_rules(plan, tmp_path, own, included):
    write_files(tmp_path, {"rules.yaml": included})
    with pytest.raises(InvalidArgumentError, match=r"an included file has x-sandmesh\..*one file"):
        plan(top={"include": ["rules.yaml"], **own})


def test_a_config_wins_over_its_file_and_a_document_has_variables(plan, monkeypatch):
    assert plan(top={"x-sandmesh": {"fork": False}}, fork=True).options.fork is True
    monkeypatch.setenv("TAG", "3")
    document = {"services": {"default": {"image": "app:$TAG", "command": "echo $$TAG"}}}
    service = plan_for(document, {}).project.services["default"]
    assert service == {"image": "app:3", "command": ["echo", "$TAG"]}


def test_samples_with_different_secrets_share_no_parent(plan):
    top = {"secrets": {"a": {"environment": "SAMPLE_METADATA_FLAG"}}, "x-sandmesh": {"fork": True}}
    first, second = (plan(top=top, metadata={"flag": flag}) for flag in "12")
    assert (first.key == second.key, first.options.fork) == (False, False)


def test_docker_is_used_only_for_what_a_vm_cannot_be_by_itself(plan):
    usual = {"init": True, "mem_limit": "1g", "command": "serve", "user": "app", "x-default": True}
    assert not plan(usual).docker
    narrowing = ({"cap_drop": ["ALL"]}, {"read_only": True}, {"volumes": ["./a:/a"]})
    assert all(plan(each).docker for each in narrowing)
    assert plan({"deploy": {"resources": {"limits": {"pids": 9}}}}).docker
    assert plan(other={}).docker


def test_the_size_is_that_of_the_services_together(plan):
    small = plan({"cpus": 1.5, "mem_limit": "0.25gb"})
    assert (small.size, small.build_size) == (Size(2, 256, 10240), Size(2, 2048, 10240))
    limited = {"deploy": {"resources": {"limits": {"cpus": "2", "memory": "1G"}}}}
    assert plan({"cpus": 1}, limited).size == Size(3, 2048 + 1024 + 512, 20480)
    assert plan(limited, top={"x-sandmesh": {"vcpus": 4}}, disk_mib=99).size == Size(4, 1024, 99)


def test_a_samples_metadata_fills_its_file_in(plan):
    filled = plan({"image": "app:${SAMPLE_METADATA_APP_TAG}"}, metadata={"app tag": 3})
    assert (images_to_pull(filled.project), filled.options.fork) == (["app:3"], False)
    assert plan(metadata={"a": 1}).key == plan(metadata={"a": 2}).key != plan({"user": "x"}).key


@pytest.mark.parametrize(
    ("default", "top", "words"),
    [
        ({"gpus": "all"}, {}, "services.default.gpus: a sandbox has no GPU"),
        ({"deploy": {"resources": {"reservations": {"devices": [{}]}}}}, {}, "no GPU"),
        ({"devices": ["/dev/kvm"]}, {}, "no /dev/kvm"),
        ({"platform": "windows/amd64"}, {}, "not windows/amd64"),
        ({"runtime": "runsc"}, {}, "not runsc"),
        ({"scale": 2}, {}, "replicas"),
        ({"build": {"ssh": ["default"]}}, {}, "build.ssh"),
        ({"build": "absent"}, {}, "is not a folder"),
        ({"volumes": ["/data:/data"]}, {}, "cannot write to this machine's /data"),
        ({"volumes": ["/:/host:ro"]}, {}, "cannot be copied"),
        ({"x-local": True, "read_only": True}, {}, "x-local"),
        ({"networks": ["typo"]}, {}, "'typo' is not defined"),
        ({"mem_limit": "lots"}, {}, "'lots' is not a size"),
        ({"cpus": "inf"}, {}, "'inf' is not a number"),
        ({}, {"volumes": {"data": {"external": True}}}, "volumes.data: it is external"),
        ({}, {"x-sandmesh": {"memory": 1}}, "x-sandmesh.memory: Extra"),
        ({}, {"services": {"web": {"image": "a"}}}, "name a service `default`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(plan, default, top, words):
    with pytest.raises(InvalidArgumentError, match=r"compose\.yaml: ") as raised:
        plan(default, top=top)
    assert words in str(raised.value)


def test_an_images_name_changes_only_with_what_it_is_built_from(plan, tmp_path):
    def name(folder, files, **build):
        write_files(tmp_path / folder, {"Dockerfile": "FROM a", ".dockerignore": "*.log"} | files)
        return content_name(plan({"build": {"context": folder, **build}}))

    first = name("one", {"a": "1"})
    os.utime(tmp_path / "one/a", (0, 0))
    assert first == name("one", {"new.log": ""}) == name("two", {"a": "1"})
    others = [name("two", {}, args=["A=1"]), name("two", {}, target="t"), name("two", {"a": "2"})]
    (tmp_path / "one/a").chmod(0o755)
    assert len({first, *others, name("one", {})}) == 5


def test_the_guest_gets_copies_of_mounts_and_may_neither_pull_nor_build(
    plan, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOKEN", "hunter2")
    write_files(tmp_path, {"Dockerfile": "FROM a"})
    socket = "/var/run/docker.sock"
    made = plan(
        {"build": ".", "volumes": ["./data/file:/file", f"{socket}:{socket}"]},
        {"image": "app:latest", "volumes": ["./data:/data"]},
        {"secrets": {"token": {"environment": "TOKEN"}}},
    )
    layout = lay_out(made)
    services, data = layout.document["services"].values(), layout.copies[f"{tmp_path}/data"]
    assert [volume["source"] for each in services for volume in each["volumes"]] == [
        f"{data}/file",
        socket,
        data,
    ]
    assert [("build" in each, each["pull_policy"]) for each in services] == [(False, "never")] * 2
    assert layout.texts == {layout.document["secrets"]["token"]["file"]: "hunter2"}
    assert images_to_pull(made.project) == []


def test_a_service_that_does_its_job_and_ends_has_not_failed():
    states = [{"Status": "exited", "ExitCode": code} for code in (0, 3)]
    states += [{"Status": "running", "Health": each} for each in (None, {"Status": "unhealthy"})]
    assert [*map(progress, states)] == ["ended", "failed", "ready", "unhealthy"]
