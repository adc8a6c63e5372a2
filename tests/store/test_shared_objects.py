"""Objects that many snapshots share, in a real S3 service."""

import io
import itertools
import random
import time
from dataclasses import dataclass, field

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.stored_names import key_of, name_of
from sandmesh_worker.documents import DamagedError, digest_of
from sandmesh_worker.storage import bucket as buckets
from sandmesh_worker.storage import parts
from sandmesh_worker.storage.bucket import Bucket
from sandmesh_worker.storage.bundles import MAX_FILE_BYTES, read_bundle
from sandmesh_worker.storage.encryption import Decryptor, read_up_to
from sandmesh_worker.storage.eviction import Cached, surplus
from sandmesh_worker.storage.shared_objects import SharedObjects
from tests.worker.fake_host import STORE_SECRET

CONTENT = b"a kernel"
DIGEST = digest_of(CONTENT)
# The least that S3 takes.
PIECE = 5 << 20


@pytest.fixture
def publish(tmp_path):
    (file := tmp_path / "file").write_bytes(CONTENT)

    def publish(objects, holder):
        objects.hold(holder, [DIGEST])
        if not objects.has(DIGEST):
            objects.upload(DIGEST, {"file": file})

    return publish


@pytest.fixture
def download(tmp_path):
    return lambda objects: objects.download(
        DIGEST, ["file"], tmp_path, lambda folder: (folder / "file").read_bytes()
    )


@dataclass(frozen=True)
class Interrupted(Bucket):
    """Lets something else happen before one of its calls."""

    before: dict = field(default_factory=dict)
    calls: object = field(default_factory=itertools.count)

    def call(self, *arguments, **options):
        self.before.pop(next(self.calls), lambda: None)()
        return super().call(*arguments, **options)

    def page(self, *arguments, **options):
        self.before.pop(next(self.calls), lambda: None)()
        return super().page(*arguments, **options)


def test_a_large_object_appears_whole_or_not_at_all(bucket, monkeypatch):
    monkeypatch.setattr(buckets, "RANGE_BYTES", PIECE)
    data = random.Random(1).randbytes(2 * PIECE + 99)

    def pieces(key, *, failing):
        yield data
        wait_until(bucket.unfinished, "the upload to begin")
        assert key not in bucket.keys("")
        if failing:
            raise OSError("the disk failed")

    bucket.upload("whole", pieces("whole", failing=False), len(data))
    with bucket.open("whole") as body:
        assert read_up_to(body, 3 * PIECE) == data

    with pytest.raises(OSError, match="the disk failed"):
        bucket.upload("half", pieces("half", failing=True), len(data))
    assert (list(bucket.keys("")), bucket.unfinished()) == (["whole"], [])
    with pytest.raises(FileNotFoundError), bucket.open("half"):
        pass


def test_an_object_is_stored_once_and_goes_with_its_last_holder(bucket, publish, download):
    objects = SharedObjects(bucket, STORE_SECRET)
    for holder in ("first", "second"):
        publish(objects, holder)
    objects.release("first")
    objects.sweep(spare_seconds=0)
    assert (len(bucket.keys("shared/")), download(objects)) == (1, CONTENT)
    objects.release("second")
    objects.sweep()
    assert objects.has(DIGEST), "a new copy is spared for a while"
    objects.sweep(spare_seconds=0)
    assert bucket.keys("") == {}


@pytest.mark.parametrize("interrupted", ["sweep", "suspend"])
def test_a_sweep_at_any_moment_of_a_suspend_leaves_what_it_needs(
    bucket, publish, download, interrupted
):
    for moment in itertools.count():
        place = bucket.below(str(moment))
        objects = SharedObjects(place, STORE_SECRET)
        publish(objects, "earlier")
        objects.release("earlier")
        steps = {
            "sweep": lambda through: through.sweep(spare_seconds=0),
            "suspend": lambda through: publish(through, "later"),
        }
        first, (second,) = steps.pop(interrupted), steps.values()
        before = {moment: lambda second=second, objects=objects: second(objects)}
        first(
            SharedObjects(Interrupted(place.client, place.name, place.prefix, before), STORE_SECRET)
        )
        if before:
            break
        objects.sweep(spare_seconds=0)
        assert download(objects) == CONTENT
    assert moment >= 2


def test_a_hold_on_a_later_page_is_seen(bucket, publish, monkeypatch):
    objects = SharedObjects(bucket, STORE_SECRET)
    for holder in "abc":
        objects.hold(holder, [holder])
    publish(objects, "last")
    monkeypatch.setattr("sandmesh_worker.storage.bucket.PAGE_KEYS", 2)
    objects.sweep(spare_seconds=0)
    assert objects.has(DIGEST)


def test_a_damaged_copy_is_refused_and_the_next_holder_replaces_it(bucket, publish, download):
    objects = SharedObjects(bucket, STORE_SECRET)
    publish(objects, "first")
    (key,) = bucket.keys("shared/")
    with bucket.open(key) as body:
        bucket.call("put_object", key, Body=body.read(1000)[:-1])
    with pytest.raises(DamagedError):
        download(objects)
    publish(objects, "second")
    assert download(objects) == CONTENT


def test_a_digest_without_the_secret_neither_finds_nor_opens_an_object(bucket, publish):
    publish(SharedObjects(bucket, STORE_SECRET), "first")
    outsider = SharedObjects(bucket, b"another")
    assert not outsider.has(DIGEST)
    (key,) = bucket.keys("shared/")
    with bucket.open(key) as body, pytest.raises(DamagedError):
        Decryptor(body, key_of(b"another", DIGEST), key.rpartition("/")[0]).read(1)


def test_a_sweep_ends_the_uploads_that_were_given_up_and_no_other(bucket):
    objects = SharedObjects(bucket, STORE_SECRET)
    now = int(time.time())
    objects.hold("snp_live", [DIGEST])
    live = {"snapshots/snp_live/memory", f"shared/{name_of(STORE_SECRET, DIGEST)}/{now:012}-a.data"}
    old = f"shared/{name_of(STORE_SECRET, DIGEST)}/{now - 2 * 86400:012}-a.data"
    for key in (*live, old, "snapshots/snp_dead/memory", f"shared/dead/{now:012}-a.data"):
        bucket.call("create_multipart_upload", key)
    objects.sweep()
    assert {key for key, _ in bucket.unfinished()} == live


@pytest.mark.parametrize(
    "records",
    [
        [],
        [("../file", 1, b"")],
        [("file", MAX_FILE_BYTES + 1, b"")],
        [("file", 1, b""), ("file", 0, b"long")],
        [("file", 4, b""), ("file", 0, b"same"), ("file", 0, b"same")],
    ],
)
def test_a_bundle_makes_only_the_expected_files_within_their_sizes(tmp_path, records):
    bundle = b"".join(parts.packed(parts.Record(*record) for record in records))
    (folder := tmp_path / "folder").mkdir()
    with pytest.raises(DamagedError):
        read_bundle(io.BytesIO(bundle), ["file"], folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_the_cache_keeps_the_latest_used_and_counts_what_they_share_once():
    entries = [Cached(name, used, {name: 10, "base": 100}) for used, name in enumerate("abc")]
    assert surplus(entries, [], 130, 9) == set()
    assert surplus(entries, [], 129, 9) == {"a"}
    assert surplus(entries, [], 109, 9) == {"a", "b", "c"}
    assert surplus(entries, ["base"], 10, 9) == {"a", "b"}
    assert surplus(entries, [], 130, 1) == {"a", "b"}
