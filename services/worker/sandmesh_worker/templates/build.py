"""One build, from its source to a template that has been seen to boot."""

import asyncio
from dataclasses import replace
from pathlib import Path

from sandmesh.v1 import templates_pb2
from sandmesh.v1.templates_pb2 import Provenance, StartCommand
from sandmesh_common.dockerfile.references import parse_reference
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.documents import digest_of
from sandmesh_worker.sandbox.registry import Roster
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import AssetLibrary, Build, Start, Template, file_digest
from sandmesh_worker.templates import importing
from sandmesh_worker.templates.build_env import State, Workshop
from sandmesh_worker.templates.dockerfile_runner import Recipe


async def make(shop: Workshop, roster: Roster, upload: Path | None) -> templates_pb2.Template:
    spec, provenance = shop.request.spec, shop.provenance
    for digest in shop.request.templates.values():
        await shop.fetch(digest)
    shop.node.room.require_disk("build the template")
    if spec.sandbox_id:
        provenance.kind, provenance.source = Provenance.KIND_SANDBOX, spec.sandbox_id
        state = await _from_sandbox(shop, roster)
    elif spec.dockerfile:
        provenance.kind = Provenance.KIND_DOCKERFILE
        provenance.source_digest = digest_of(spec.dockerfile.encode())
        provenance.context_digest = await in_thread(file_digest, upload) if upload else ""
        state = await Recipe(shop, upload).follow()
    elif upload:
        step = shop.record("FROM the uploaded archive")
        state = await importing.from_archive(shop, upload, step)
        provenance.kind, provenance.source_digest = Provenance.KIND_ARCHIVE, step.digest
    else:
        provenance.source = str(parse_reference(spec.image))
        step = shop.record(f"FROM {provenance.source}")
        state = await importing.from_registry(shop, spec.image, step)
        provenance.kind, provenance.source_digest = Provenance.KIND_IMAGE, step.digest
    await shop.bench.close()

    if spec.HasField("start"):
        start = _start_of(spec.start, state.defaults)
        state = replace(state, defaults=state.defaults.changed(start=start))
    state = await shop.seal(state)
    shop.log.say("==> booting it" + (" and its start command" if state.defaults.start else ""))
    await shop.assets.verify(state.root)
    await shop.node.images.base(
        Build(platform=shop.node.platform, template=state.root, shape=shop.shape)
    )
    await shop.node.archive.publish_template(shop.request.build_id, state.root)
    template = describe(shop.assets, state.root)
    template.provenance.CopyFrom(provenance)
    return template


def describe(assets: AssetLibrary, digest: str) -> templates_pb2.Template:
    template = assets.template(digest)
    described = templates_pb2.Template(
        digest=digest,
        user=template.user,
        cwd=template.cwd,
        env=template.env,
        size_bytes=sparse.allocated_bytes(assets.file(template.disk)),
        entrypoint=template.entrypoint,
        cmd=template.cmd,
        labels=template.labels,
        exposed_ports=template.ports,
    )
    if start := template.start:
        described.start.CopyFrom(StartCommand(**start.model_dump(exclude={"ready_seconds"})))
        described.start.ready_timeout.FromMilliseconds(round(start.ready_seconds * 1000))
    return described


def _start_of(command: StartCommand, template: Template) -> Start:
    argv = tuple(command.argv) or (*template.entrypoint, *template.cmd)
    if not argv:
        raise ServiceError(
            Reason.START_FAILED, "there is no ENTRYPOINT or CMD to start; give a start command"
        )
    return Start(
        argv=argv,
        ready_port=command.ready_port,
        ready_path=command.ready_path,
        ready_argv=tuple(command.ready_argv),
        ready_seconds=command.ready_timeout.ToMilliseconds() / 1000,
    )


async def _from_sandbox(shop: Workshop, roster: Roster) -> State:
    sandbox = roster.get(shop.request.spec.sandbox_id)
    step = shop.record(f"FROM the files of {sandbox.id}")
    step.ran, step.digest = True, sandbox.record.template
    state = await shop.fetch(sandbox.record.template)
    copied, saved = shop.new_path(), shop.new_path()
    # Never cancelled with the build, which would leave the sandbox paused.
    copying = sandbox.turns.submit(
        "copy the sandbox's disk", None, lambda: sandbox.copy_disk(copied)
    )
    await asyncio.wait([copying])
    if copying.cancelled():
        raise ServiceError(Reason.NOT_FOUND, f"sandbox {sandbox.id} was deleted")
    copying.result()
    shop.provenance.source_digest = f"sha256:{await in_thread(sparse.content_digest, copied)}"
    # Only a guest may replay the disk's journal.
    async with shop.bench.at(state.root, copied) as commands:
        await shop.bench.save(commands, saved)
    await shop.bench.close()
    return await shop.stack(state, saved)
