"""Real workers that share a real S3 service. Their VMs are fakes."""

import itertools
import secrets
from collections import Counter

import pytest

from sandmesh_common.ids import new_id
from sandmesh_common.settings import load_settings
from sandmesh_common.stored_names import folder_of
from sandmesh_worker.documents import digest_of
from sandmesh_worker.snapshots import stores
from sandmesh_worker.storage import bucket as buckets
from sandmesh_worker.storage import retries
from sandmesh_worker.storage.assets import Template
from sandmesh_worker.storage.encryption import read_up_to
from sandmesh_worker.storage.manifest import MANIFEST, Manifest, read_manifest
from sandmesh_worker.storage.remote_snapshot import RemoteFolder
from sandmesh_worker.vm import machine
from tests.worker.fake_host import STORE_SECRET, FakeAgentClient, FakeHost

KEY = secrets.token_bytes(32)
THOUGHT = secrets.token_hex(16)


@pytest.fixture
def deployment(bucket):
    """The workers' part of the bucket."""
    return bucket.below(folder_of(STORE_SECRET))


@pytest.fixture
def calls():
    """How often the workers made each call, by its name and the end of its key."""
    return Counter()


@pytest.fixture
async def new_host(xfs_path, monkeypatch, store_env, calls, s3):
    s3.wait_until_warm()
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    monkeypatch.setattr(retries, "RETRY_SECONDS", 0)
    shared = buckets.connect(load_settings(store_env, file=False))

    def count(params, model, **_):
        calls[model.name, params.get("Key", "").rpartition("/")[2]] += 1

    shared.client.meta.events.register("provide-client-params.s3", count)
    hosts, numbers = [], itertools.count()

    async def new_host(*, own_client=False, **settings):
        monkeypatch.setattr(stores, "connect", buckets.connect if own_client else lambda _: shared)
        (home := xfs_path / f"host{next(numbers)}" / "home").mkdir(parents=True)
        host = FakeHost(home)
        changes = {f"SANDMESH_{name.upper()}": str(value) for name, value in settings.items()}
        host.settings = load_settings(store_env | changes | {"SANDMESH_HOME": str(home)})
        # Only the first has this agent, whose digest is that of its file.
        host.agent = "sha256:agent" if hosts else digest_of(b"")
        await host.start_worker()
        hosts.append(host)
        return host

    yield new_host
    for host in hosts:
        await host.stop_worker()


@pytest.fixture
async def first(new_host):
    """It runs a sandbox of a template that only it has."""
    host = await new_host()
    use_template(host, build_template(host))
    await host.do("Start")
    host.vm.learn(THOUGHT)
    return host


def build_template(host):
    assets = host.worker.launcher.assets
    (disk := host.home / "built").write_bytes(THOUGHT.encode())
    digest = assets.add_file(disk, digest_of(disk.read_bytes()))
    return assets.add_template(Template(disk=digest, user="", cwd="", env={}, built=True))


def use_template(host, digest):
    host.default = host.default.model_copy(update={"template": digest})


async def suspend(host):
    return (await host.do("Suspend", snapshot_id=new_id("snp"), snapshot_key=KEY)).snapshot.id


def wake(host, snapshot_id, key=KEY):
    return host.order("Start", snapshot_id=snapshot_id, snapshot_keys={snapshot_id: key})()


def read(bucket, key):
    with bucket.open(key) as body:
        return read_up_to(body, 1 << 30)


def rewrite_manifest(bucket, snapshot_id, change):
    with (remote := RemoteFolder(bucket, snapshot_id, KEY)).open(MANIFEST) as file:
        change(content := read_manifest(file, snapshot_id).model_dump())
    remote.write(MANIFEST, Manifest.model_validate(content).encode())


def files_in(host, folder):
    return sorted(path.name for path in (host.home / folder).iterdir())


async def moved(direction, work):
    """The result of `work`, and the bytes that it sent or received."""
    before = (counter := buckets._BYTES.labels(direction))._value.get()
    return await work, counter._value.get() - before
