"""`TemplateService`: templates, their builds and uploads, and a project's restriction."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Collection
from dataclasses import replace

from google.longrunning.operations_pb2 import Operation as OperationView
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import templates_pb2 as pb
from sandmesh.v1.templates_pb2_grpc import TemplateServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.builds_pb2 import FetchLogRequest
from sandmesh_common.paging import DEFAULT_PAGE_SIZE, Page
from sandmesh_common.rpc import Context
from sandmesh_controller.api.base import Api
from sandmesh_controller.api.first_boot import boot_on_workers
from sandmesh_controller.api.first_use import building_first
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.builds import keyed_uploads, lifecycle, records, specs, uploads
from sandmesh_controller.builds.upload_storage import lock_key_for, storage_for
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.template_models import Restriction, Upload
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import WorkerInfo, load_worker
from sandmesh_controller.limits import MAX_PAGE_BYTES, WATCH_HEARTBEAT_SECONDS
from sandmesh_controller.resources import access, sizes
from sandmesh_controller.templates import catalog, first_use, limits, names


class TemplateApi(Api, TemplateServiceServicer):
    """Serves `TemplateService`."""

    async def GetTemplate(self, request: pb.GetTemplateRequest, context: Context) -> pb.Template:
        project_id = access.caller_of(context).project_id
        found = await self._db.read(lambda tx: catalog.find(tx, project_id, request.name, "name"))
        return found.template

    async def ListTemplates(
        self, request: pb.ListTemplatesRequest, context: Context
    ) -> pb.ListTemplatesResponse:
        project_id = access.caller_of(context).project_id
        page = Page.of(request.page_size, request.page_token, "templates", project_id, request.name)
        found = await self._db.read(
            lambda tx: catalog.listing(tx, project_id, page.after, page.fetch, request.name)
        )
        response, size = pb.ListTemplatesResponse(), 0
        for template in found:
            size += template.ByteSize()
            if len(response.templates) == page.size or size > MAX_PAGE_BYTES:
                last = catalog.sort_key(response.templates[-1])
                response.next_page_token = page.token_after(last)
                break
            response.templates.append(template)
        return response

    async def BuildTemplate(
        self, request: pb.BuildTemplateRequest, context: Context
    ) -> OperationView:
        caller = access.caller_of(context)
        spec = specs.checked(request)
        plan = await asyncio.to_thread(specs.plan_of, spec)
        if spec.sandbox_id:
            # Its worker may have gone. A refusal is the build's to give, unless it is a repeat.
            with contextlib.suppress(ServiceError):
                await self._locate(caller, spec.sandbox_id)

        def begin(tx: Transaction) -> Operation:
            return lifecycle.begin(tx, caller, spec, plan)

        return await building_first(
            self._db, caller, request, lambda _: self._operate(caller, request, begin)
        )

    async def PrepareTemplate(
        self, request: pb.PrepareTemplateRequest, context: Context
    ) -> pb.Template:
        caller = access.caller_of(context)
        image = first_use.checked_image(request.image, request.pull, "")
        if not (image or request.name):
            raise fields.invalid("name", "is required, unless image is given")

        def find(tx: Transaction, built: Collection[str]) -> pb.Template:
            if image:
                found = first_use.find_image(tx, caller.project_id, image, request.pull, built)
            else:
                found = catalog.find(tx, caller.project_id, request.name, "name")
            if not found.template.digest:
                raise first_use.UnbuiltError(found.template.name, image, request.pull)
            return found.template

        template = await building_first(
            self._db, caller, request, lambda built: self._db.read(lambda tx: find(tx, built))
        )
        await boot_on_workers(self._db, caller, request, template.digest)
        return template

    async def CheckDockerfile(self, request: pb.CheckDockerfileRequest, context: Context) -> Empty:
        access.caller_of(context)
        await asyncio.to_thread(specs.checked_plan, request, set(request.secret_ids))
        return Empty()

    async def TagTemplate(self, request: pb.TagTemplateRequest, context: Context) -> pb.Template:
        caller = access.caller_of(context)
        if not (new_names := names.checked_names(request.new_names, "new_names")):
            raise fields.invalid("new_names", "is required")

        def work(tx: Transaction) -> pb.Template:
            return catalog.tag(tx, caller.project_id, request.name, new_names)

        return await mutate(self._db, caller, request, pb.Template, work)

    async def DeleteTemplate(self, request: pb.DeleteTemplateRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            catalog.delete(tx, caller.project_id, request.name)
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)

    async def ReserveBuild(self, request: pb.ReserveBuildRequest, context: Context) -> pb.Build:
        caller = access.caller_of(context)
        given = [names.checked_name(request.name, "name")]
        given += names.checked_names(request.extra_names, "extra_names")
        sizes.checked(request.resources, "resources")

        def work(tx: Transaction) -> pb.Build:
            project_id, state = tx.project(caller.project_id).id, pb.Build.STATE_RESERVED
            return records.put(tx, project_id, new_id("bld"), state, given, request.resources)

        return await mutate(self._db, caller, request, pb.Build, work)

    async def GetBuild(self, request: pb.GetBuildRequest, context: Context) -> pb.Build:
        project_id = access.caller_of(context).project_id
        return await self._db.read(lambda tx: records.find(tx, project_id, request.build_id))

    async def ListBuilds(
        self, request: pb.ListBuildsRequest, context: Context
    ) -> pb.ListBuildsResponse:
        project_id = access.caller_of(context).project_id
        page = Page.of(request.page_size, request.page_token, "builds", project_id, request.name)
        # Each may have some 15 KiB of names and error.
        page = replace(page, size=min(page.size, DEFAULT_PAGE_SIZE))
        found = await self._db.read(
            lambda tx: records.listing(tx, project_id, request.name, page.after, page.fetch)
        )
        builds, token = page.cut(found, key=lambda build: build.id)
        return pb.ListBuildsResponse(builds=builds, next_page_token=token)

    async def ReadBuildLog(
        self, request: pb.ReadBuildLogRequest, context: Context
    ) -> AsyncIterator[pb.BuildLogEvent]:
        project_id = access.caller_of(context).project_id
        if request.offset < 0:
            raise fields.invalid("offset", "must not be negative")
        follows = request.follow or not request.HasField("follow")

        def read(tx: Transaction) -> tuple[bool, WorkerInfo | None]:
            build = lifecycle.find(tx, project_id, request.build_id)
            worker = load_worker(tx, build.worker_id) if build.worker_id else None
            return follows and build.end_time is None, worker

        fetch = FetchLogRequest(build_id=request.build_id, offset=request.offset)
        heartbeat_time = 0.0
        while True:
            # Read first, so that nothing that was logged before the end can be missed.
            with self._db.signals.listen(request.build_id) as changes:
                fetch.wait, worker = await self._db.read(read)
                if fetch.wait and worker is None:
                    await changes.wait(heartbeat_time - time.monotonic())
            data = b""
            if worker:
                data = (await with_retries(self._clients.builder(worker).FetchLog, fetch)).data
            if data:
                yield pb.BuildLogEvent(chunk=pb.BuildLogChunk(offset=fetch.offset, data=data))
                fetch.offset += len(data)
            elif not fetch.wait:
                yield pb.BuildLogEvent(end=Empty())
                return
            elif time.monotonic() > heartbeat_time:
                heartbeat_time = time.monotonic() + WATCH_HEARTBEAT_SECONDS
                yield pb.BuildLogEvent(heartbeat=Empty())
            else:
                await asyncio.sleep(limits.LOG_PAUSE_SECONDS)

    async def CancelBuild(self, request: pb.CancelBuildRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            build = lifecycle.find(tx, caller.project_id, request.build_id)
            if build.project_id != caller.project_id and not caller.operator:
                message = (
                    "every project may be waiting for this build; only an operator can cancel it"
                )
                raise ServiceError(Reason.PERMISSION_DENIED, message, field="build_id")
            if build.end_time is not None:
                # It frees nothing, and its request id takes room.
                project_limit.admit(tx, caller.project_id)
            lifecycle.end(tx, build.id, ServiceError(Reason.OPERATION_ABORTED, "it was cancelled"))
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)

    async def CreateUpload(self, request: pb.CreateUploadRequest, context: Context) -> pb.Upload:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> pb.Upload:
            return uploads.create(tx, caller.project_id, request.size_bytes, request.key)

        return await mutate(self._db, caller, request, pb.Upload, work)

    async def FindUpload(self, request: pb.FindUploadRequest, context: Context) -> pb.Upload:
        project_id = access.caller_of(context).project_id

        def use(tx: Transaction) -> pb.Upload:
            upload = keyed_uploads.use(tx, project_id, request.key, "key")
            return uploads.view(upload, upload.size_bytes)

        return await self._db.write(use, durable=False, lock_key=lock_key_for(project_id))

    async def WriteUpload(self, request: pb.WriteUploadRequest, context: Context) -> pb.Upload:
        project_id = access.caller_of(context).project_id

        def touch(tx: Transaction) -> Upload:
            upload = uploads.find(tx, project_id, request.upload_id, "upload_id")
            fields.check_size(request.data, limits.MAX_UPLOAD_PIECE_BYTES, "bytes", "data")
            upload.write_time = tx.now
            if upload.key:
                keyed_uploads.grow(tx, upload, len(request.data))
            return upload

        upload = await self._db.write(touch, durable=False, lock_key=lock_key_for(project_id))
        storage = storage_for(self._db.settings)
        received = await storage.write(self._db, upload, request.offset, request.data)
        return uploads.view(upload, received)

    async def DeleteUpload(self, request: pb.DeleteUploadRequest, context: Context) -> Empty:
        caller = access.caller_of(context)

        def work(tx: Transaction) -> Empty:
            uploads.delete(tx, caller.project_id, request.upload_id)
            return Empty()

        return await mutate(self._db, caller, request, Empty, work, allow_on_full_disk=True)

    async def GetTemplateRestriction(
        self, request: pb.GetTemplateRestrictionRequest, context: Context
    ) -> pb.TemplateRestriction:
        project_id = access.caller_of(context).project_id
        return _view(await self._db.read(lambda tx: catalog.restriction_of(tx, project_id)))

    async def SetTemplateRestriction(
        self, request: pb.SetTemplateRestrictionRequest, context: Context
    ) -> pb.TemplateRestriction:
        caller = access.caller_of(context)
        digests = catalog.checked_digests(list(request.digests), "digests")

        def work(tx: Transaction) -> pb.TemplateRestriction:
            restriction = catalog.restriction_of(tx, tx.project(caller.project_id).id)
            access.check_etag(str(restriction.version), request.etag)
            restriction.enforced, restriction.digests = request.enforced, digests
            restriction.version += 1
            tx.sql.add(restriction)
            return _view(restriction)

        return await mutate(self._db, caller, request, pb.TemplateRestriction, work)


def _view(restriction: Restriction) -> pb.TemplateRestriction:
    return pb.TemplateRestriction(
        enforced=restriction.enforced, digests=restriction.digests, etag=str(restriction.version)
    )
