"""Real workers that share a real S3 service. Their VMs are fakes."""

import asyncio

import pytest

from sandmesh_common.errors import Reason, StartupError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1 import worker_pb2 as pb
from sandmesh_common.settings import load_settings
from sandmesh_common.stored_names import name_of
from sandmesh_worker.storage import bucket as buckets
from sandmesh_worker.storage.shared_objects import SharedObjects
from tests.controller.world import refusal, until
from tests.store.hosts import (
    KEY,
    THOUGHT,
    build_template,
    files_in,
    read,
    rewrite_manifest,
    suspend,
    use_template,
    wake,
)
from tests.worker.fake_host import STORE_SECRET


async def test_a_worker_that_has_seen_nothing_of_a_sandbox_wakes_it(first, new_host):
    process = await first.start_process()
    snapshot_id = await suspend(first)
    second = await new_host()
    await wake(second, snapshot_id)
    assert (second.vm.thought, second.vm.on_disk) == (THOUGHT, THOUGHT)
    assert second.vm.spec.template_disk.read_text() == THOUGHT
    assert second.vm.spec.agent_disk.name == first.agent.replace(":", "-")
    assert second.sandbox.processes.get(process.id).argv == ["sleep"]

    second.vm.learn("later")
    again = await suspend(second)
    await second.api.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id=snapshot_id), None)
    third = await new_host()
    await wake(third, again)
    assert third.vm.thought == "later"


async def test_another_worker_shows_a_sandboxs_processes_without_fetching_its_memory(
    first, new_host, calls
):
    process = await first.start_process()
    snapshot_id = await suspend(first)
    second = await new_host()
    second.generation = 2
    calls.clear()
    await second.do("Host", snapshot_id=snapshot_id, snapshot_key=KEY)
    assert second.sandbox.processes.get(process.id).argv == ["sleep"]
    assert {name for _, name in calls if name.endswith(".index")} == {"output.index"}
    await wake(second, snapshot_id)
    assert second.vm.thought == THOUGHT


async def test_the_bucket_reveals_no_content_digest_or_key(first, deployment):
    await suspend(first)
    manifest = next(iter(first.worker.archive.manifests.values()))
    disk = first.worker.launcher.assets.template(manifest.boot_spec.template).disk
    digests = [manifest.boot_spec.template, manifest.boot_snapshot_digest, disk, first.agent]
    hidden = [THOUGHT, KEY.hex(), first.id, *(each.removeprefix("sha256:") for each in digests)]
    objects = {key: read(deployment, key) for key in deployment.keys("")}
    everything = b"".join(key.encode() + body for key, body in objects.items())
    assert [text for text in hidden if text[:16].encode() in everything] == []
    assert {body[:9] for key, body in objects.items() if "snapshots/" in key} == {b"sandmesh\x01"}


async def test_the_manifest_is_written_last(first, calls):
    await suspend(first)
    written = [key for name, key in calls if name == "PutObject"]
    assert (written[0][:4], written[-1]) == ("snp_", "manifest.json")


async def test_another_key_or_another_snapshots_part_is_refused(first, new_host, deployment):
    other = (await first.do("Snapshot", snapshot_id=new_id("snp"), snapshot_key=KEY)).id
    snapshot_id = await suspend(first)
    second = await new_host()
    assert (await refusal(wake(second, snapshot_id, bytes(32)))).reason is Reason.SNAPSHOT_CORRUPT
    swapped = read(deployment, f"snapshots/{other}/memory.index")
    deployment.call("put_object", f"snapshots/{snapshot_id}/memory.index", Body=swapped)
    error = await refusal(wake(second, snapshot_id))
    assert (error.reason, "memory" in error.message) == (Reason.SNAPSHOT_CORRUPT, True)
    assert (second.driver.vms, files_in(second, "cache")) == ({}, [])


async def test_a_file_that_lacks_its_digest_is_refused(first, new_host):
    (first.home / "built").write_bytes(b"changed after its check")
    snapshot_id = await suspend(first)
    second = await new_host()
    assert (await refusal(wake(second, snapshot_id))).reason is Reason.TEMPLATE_CORRUPT
    assert files_in(second, "downloads") == []


async def test_a_restart_elsewhere_needs_no_memory_and_no_compatible_vmm(
    first, new_host, deployment, calls
):
    process = await first.start_process()
    snapshot_id = await suspend(first)
    second = await new_host()
    second.driver.compatibility = "newer"
    use_template(second, first.default.template)
    assert (await refusal(wake(second, snapshot_id))).reason is Reason.SNAPSHOT_INCOMPATIBLE
    await second.do("Start", restart={"snapshot_id": snapshot_id}, snapshot_keys={snapshot_id: KEY})
    assert (second.vm.thought, second.vm.on_disk) == ("", THOUGHT)
    assert second.sandbox.processes.get(process.id).argv == ["sleep"]
    assert calls["GetObject", "memory.index"] == 0


async def test_a_snapshot_brings_its_vmm_to_a_worker_that_never_had_it(new_host):
    first, second = await new_host(), await new_host()
    older, _ = first.driver.use_vmm("7.2.0"), second.driver.use_vmm("10.0.0")
    use_template(first, build_template(first))
    await first.do("Start")
    first.vm.learn(THOUGHT)
    await wake(second, await suspend(first))
    assert (second.vm.thought, second.vm.compatibility) == (THOUGHT, first.driver.compatibility)
    assert second.driver.vmms.find(older).paths["qemu"].read_text() == "7.2.0\n"


async def test_a_cold_start_elsewhere_downloads_no_memory(first, new_host, calls):
    snapshot_id = await suspend(first)
    second = await new_host()
    second.driver.compatibility = "newer"
    use_template(second, first.default.template)
    await second.do("Start", snapshot_id=snapshot_id, cold=True, snapshot_keys={snapshot_id: KEY})
    assert (second.vm.thought, second.vm.on_disk, calls["GetObject", "memory.index"]) == (
        "",
        THOUGHT,
        0,
    )


async def test_children_that_start_at_once_share_one_download(first, new_host, calls):
    snapshot_id = await suspend(first)
    second = await new_host(store_cache_mib=0)
    starts = []
    for _ in range(12):
        second.id = new_id("sbx")
        starts.append(asyncio.create_task(wake(second, snapshot_id)))
    await until(lambda: second.worker.archive.fetching or starts[-1].done())
    await second.collect()
    await asyncio.gather(*starts)
    assert [vm.thought for vm in second.driver.vms.values()] == [THOUGHT] * 12
    downloads = [count for (name, _), count in calls.items() if name == "GetObject"]
    # The manifest and five indexes; the boot snapshot, the template, its disk and the agent; and
    # the pack, for the devices, the memory and the disk.
    assert sorted(downloads) == [1] * 10 + [3]


async def test_the_cache_gives_up_everything_but_what_a_vm_needs(first, new_host):
    snapshot_id = await suspend(first)
    second = await new_host(store_cache_mib=0)
    folders = ("cache", "images", "bases", "assets/files", "assets/templates")
    empty = [files_in(second, folder) for folder in folders]
    await wake(second, snapshot_id)
    full = [files_in(second, folder) for folder in folders]
    await second.collect()
    assert [files_in(second, folder) for folder in folders] == full
    again = await suspend(second)
    await second.collect()
    assert [files_in(second, folder) for folder in folders] == empty != full
    await wake(second, again)
    assert second.vm.thought == THOUGHT


async def test_a_cached_snapshot_needs_no_store_and_a_damaged_one_is_fetched_again(first, calls):
    snapshot_id = await suspend(first)
    await first.collect()
    calls.clear()
    await wake(first, snapshot_id)
    assert not calls
    snapshot_id = await suspend(first)
    (boot_snapshot,) = files_in(first, "bases")
    for name in (f"cache/{snapshot_id}/disk", f"bases/{boot_snapshot}/memory", "built"):
        (first.home / name).write_bytes(b"rot")
    await first.replace_worker()
    await wake(first, snapshot_id)
    assert (first.vm.on_disk, first.vm.spec.template_disk.read_text()) == (THOUGHT, THOUGHT)


async def test_a_create_never_restores_another_workers_boot_snapshot(new_host):
    await new_host()
    first, second = await new_host(), await new_host()
    await first.do("Start")
    await wake(second, await suspend(first))
    fetched = second.sandbox.record.vm_info
    second.id = new_id("sbx")
    await second.do("Start")
    own = second.sandbox.record.vm_info
    assert own.boot_spec == fetched.boot_spec
    assert own.boot_snapshot_id != fetched.boot_snapshot_id


async def test_a_snapshot_cannot_claim_a_boot_snapshot_by_its_id_alone(first, new_host, deployment):
    second = await new_host()
    await second.do("Start")
    snapshot_id = await suspend(first)
    own = second.sandbox.record.vm_info.boot_snapshot_id
    rewrite_manifest(deployment, snapshot_id, lambda manifest: manifest.update(base_id=own))
    second.id = new_id("sbx")
    assert (await refusal(wake(second, snapshot_id))).reason is Reason.SNAPSHOT_CORRUPT


async def test_while_the_store_hangs_nothing_is_lost_and_then_all_resumes(
    first, new_host, s3, monkeypatch
):
    snapshot_id = await suspend(first)
    monkeypatch.setattr(buckets, "SILENCE_SECONDS", 1.5)
    running, waking = await new_host(own_client=True), await new_host(own_client=True)
    await wake(running, snapshot_id)
    with s3.frozen():
        errors = await asyncio.gather(refusal(suspend(running)), refusal(wake(waking, snapshot_id)))
    assert {(e.reason, e.retry_after) for e in errors} == {(Reason.STORE_UNAVAILABLE, 5)}
    assert (running.state, running.vm.paused) == ("running", False)
    # What lets the controller keep it suspended.
    assert not waking.sandbox.status.observe().has_run
    await wake(waking, await suspend(running))
    assert waking.vm.thought == THOUGHT


async def test_a_suspend_whose_upload_fails_leaves_the_sandbox_running(
    new_host, s3, deployment, monkeypatch
):
    monkeypatch.setattr(buckets, "SILENCE_SECONDS", 1.5)
    host = await new_host(own_client=True)
    await host.do("Start")
    hang = s3.frozen()
    host.faults.before_each = lambda call: call == "save" and hang.__enter__()
    try:
        assert (await refusal(suspend(host))).reason is Reason.STORE_UNAVAILABLE
    finally:
        hang.__exit__(None, None, None)
    assert (host.state, host.vm.paused, files_in(host, "cache")) == ("running", False, [])
    (half_made,) = set((await listing(host))[0])
    await host.api.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id=half_made), None)
    assert deployment.keys("holds/") == {}


async def test_a_repeated_snapshot_is_answered_only_from_the_bucket(first, deployment):
    take = first.order("Snapshot", snapshot_id=new_id("snp"), snapshot_key=KEY)
    stored = await take()
    key = f"snapshots/{stored.id}/manifest.json"
    manifest = read(deployment, key)
    await first.replace_worker()
    assert (await take(), read(deployment, key)) == (stored, manifest)
    # As if the worker had died just before it.
    deployment.delete(key)
    await first.replace_worker()
    await take()
    assert key in deployment.keys(key)


async def listing(host):
    snapshot_ids, templates, token = [], [], ""
    while True:
        page = await host.api.ListStore(pb.ListStoreRequest(page_token=token), None)
        snapshot_ids += page.snapshot_ids
        templates += page.templates
        if not (token := page.next_page_token):
            return snapshot_ids, templates


async def test_any_worker_can_use_and_remove_what_a_lost_one_stored(
    first, new_host, deployment, monkeypatch
):
    build_id, digest, stray = new_id("bld"), first.default.template, new_id("snp")
    await first.worker.archive.publish_template(build_id, digest)
    snapshot_id = await suspend(first)
    deployment.touch(f"snapshots/{stray}/memory")
    second = await new_host()
    with monkeypatch.context() as patch:
        patch.setattr(buckets, "PAGE_KEYS", 1)
        snapshot_ids, (template,) = await listing(second)
    assert set(snapshot_ids) == {snapshot_id, stray}
    assert template == pb.StoredTemplate(build_id=build_id, name=name_of(STORE_SECRET, digest))

    for each in snapshot_ids:
        await second.api.DeleteSnapshot(pb.DeleteSnapshotRequest(snapshot_id=each), None)
    SharedObjects(deployment, STORE_SECRET).sweep(spare_seconds=0)
    assert len(deployment.keys("shared/")) == 2
    use_template(second, digest)
    await second.do("Start")
    assert second.vm.spec.template_disk.read_text() == THOUGHT

    await second.api.ReleaseTemplate(pb.ReleaseTemplateRequest(template=template), None)
    SharedObjects(deployment, STORE_SECRET).sweep(spare_seconds=0)
    assert deployment.keys("") == {}


@pytest.mark.parametrize("kept", ["snapshot", "template"])
async def test_a_worker_refuses_a_bucket_that_would_lack_what_it_has(new_host, store_env, kept):
    host = await new_host(store_url="", store_endpoint="", store_access_key="")
    if kept == "snapshot":
        await host.do("Start")
        await host.suspend()
    else:
        await host.worker.archive.publish_template(new_id("bld"), build_template(host))
    without = host.settings
    host.settings = given = load_settings(store_env | {"SANDMESH_HOME": str(host.home)})
    with pytest.raises(StartupError, match=rf"STORE_URL.*the bucket would lack.*{kept}s: 1"):
        await host.replace_worker()

    host.settings = without
    await host.replace_worker()
    archive = host.worker.archive
    if kept == "snapshot":
        await host.delete()
        await archive.delete(*archive.manifests)
    else:
        # Its files stay, as they do for the build cache.
        archive.built.remove(archive.built.builds)
    host.settings = given
    await host.replace_worker()
    assert host.worker.archive.shared


@pytest.mark.parametrize("damaged", ["template", "base"])
async def test_a_suspend_over_a_damaged_file_is_not_called_durable(first, damaged):
    (boot_snapshot,) = files_in(first, "bases")
    (
        first.home / {"template": "built", "base": f"bases/{boot_snapshot}/memory"}[damaged]
    ).write_text("rot")
    await first.replace_worker()
    assert (await refusal(suspend(first))).reason.name.endswith("_CORRUPT")
    assert first.state == "running"


@pytest.mark.parametrize(
    "change",
    [
        lambda manifest: manifest.update(id="../elsewhere"),
        lambda manifest: manifest["build"]["platform"].update(kernel="../../file"),
        lambda manifest: manifest["build"]["shape"].update(memory_mib=2),
        lambda manifest: manifest["build"]["shape"].update(disk_mib=65),
        lambda manifest: manifest.update(parts={"disk": {"size": 1, "sha256": ""}}),
    ],
)
async def test_a_manifest_is_not_believed_for_having_the_right_key(
    first, new_host, deployment, change
):
    snapshot_id = await suspend(first)
    rewrite_manifest(deployment, snapshot_id, change)
    second = await new_host()
    assert (await refusal(wake(second, snapshot_id))).reason.name.endswith("_CORRUPT")
    assert not second.driver.vms


async def test_another_worker_rolls_a_suspended_sandbox_back_and_keeps_its_later_commands(
    first, new_host
):
    point = (await first.do("Snapshot", snapshot_id=new_id("snp"), snapshot_key=KEY)).id
    first.vm.learn("later")
    later = await first.start_process()
    own = await suspend(first)
    second = await new_host()
    keys = dict.fromkeys((point, own), KEY)
    await second.do("Rollback", snapshot_id=point, last_snapshot_id=own, snapshot_keys=keys)
    assert (second.state, second.vm.thought) == ("running", THOUGHT)
    assert "rolled back" in second.sandbox.processes.get(later.id).outcome.message
