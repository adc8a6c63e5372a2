"""Previews: port sessions that a browser holds by a cookie, or that anyone may use."""

import hmac
import secrets
from urllib.parse import quote

import sqlalchemy as sa

from sandmesh.v1 import ports_pb2 as pb
from sandmesh.v1.permissions_pb2 import SESSION_KIND_PORT
from sandmesh.v1.ports_pb2_grpc import PreviewServiceServicer
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import previews_pb2 as internal
from sandmesh_common.internal.v1.authority_pb2 import (
    Attachment,
    MintAttachmentTokenRequest,
    Principal,
)
from sandmesh_common.internal.v1.previews_pb2_grpc import PreviewAccessServiceServicer
from sandmesh_common.paging import Page
from sandmesh_common.previews import PreviewSite, digest, new_label
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api, read_page
from sandmesh_controller.api.idempotency import mutate
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.session_models import Preview, Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.sandboxes.sessions import open_session
from sandmesh_controller.sandboxes.visitors import attach_visitor


class PreviewApi(Api, PreviewServiceServicer, PreviewAccessServiceServicer):
    """Serves `PreviewService` for users, and `PreviewAccessService` for the gateway."""

    async def CreatePreview(self, request: pb.CreatePreviewRequest, context: Context) -> pb.Preview:
        caller, site = access.caller_of(context), self._db.settings.preview_site
        return await mutate(
            self._db, caller, request, pb.Preview, lambda tx: _create(tx, caller, request, site)
        )

    async def ListPreviews(
        self, request: pb.ListPreviewsRequest, context: Context
    ) -> pb.ListPreviewsResponse:
        caller, site = access.caller_of(context), self._db.settings.preview_site
        query = ("previews", caller.project_id, request.sandbox_id)
        page = Page.of(request.page_size, request.page_token, *query)

        def read(tx: Transaction) -> tuple[list[pb.Preview], str]:
            def view(preview: Preview) -> pb.Preview:
                return _view(preview, tx.sql.get_one(Session, preview.session_id), site)

            live = _live(tx, access.find_sandbox(tx, caller, request.sandbox_id))
            return read_page(tx, page, Preview, Preview.session_id, live, view)

        previews, token = await self._db.read(read)
        return pb.ListPreviewsResponse(previews=previews, next_page_token=token)

    async def ResolvePreview(
        self, request: internal.ResolvePreviewRequest, context: Context
    ) -> internal.ResolvePreviewResponse:
        if request.HasField("port"):
            return await self._resolve_port(request.port)
        preview, session = await self._db.read(lambda tx: _find(tx, request.label))
        attachment = Attachment(
            session_id=session.id,
            kind=SESSION_KIND_PORT,
            project_id=session.project_id,
            sandbox_id=session.sandbox_id,
            port=session.port,
            subject=preview.subject,
            credential_id=preview.credential_id,
        )
        return internal.ResolvePreviewResponse(
            token=await self._mint(attachment),
            public=preview.public,
            cookie_hash=preview.cookie_hash,
            expire_time=views.timestamp(preview.expire_time),
        )

    async def _resolve_port(self, wanted: internal.SandboxPort) -> internal.ResolvePreviewResponse:
        attachment, public = await attach_visitor(self._db, self._clients, wanted)
        return internal.ResolvePreviewResponse(token=await self._mint(attachment), public=public)

    async def _mint(self, attachment: Attachment) -> str:
        request = MintAttachmentTokenRequest(attachment=attachment)
        return str((await with_retries(self._clients.tokens.MintAttachmentToken, request)).token)

    async def RedeemTicket(
        self, request: internal.RedeemTicketRequest, context: Context
    ) -> internal.RedeemTicketResponse:
        cookie = secrets.token_urlsafe(32)

        def check(tx: Transaction) -> tuple[Preview, Session]:
            preview, session = _find(tx, request.label)
            if not hmac.compare_digest(preview.ticket_hash, digest(request.ticket)):
                raise _bad_ticket()
            return preview, session

        def redeem(tx: Transaction) -> float:
            preview, _ = check(tx)
            unused = (Preview.session_id == preview.session_id) & (Preview.ticket_hash != b"")
            use = (
                sa.update(Preview).where(unused).values(ticket_hash=b"", cookie_hash=digest(cookie))
            )
            if not tx.sql.connection().execute(use).rowcount:
                raise _bad_ticket()
            return preview.expire_time

        # Anyone can send a ticket, and a wrong one must not queue with real writes.
        _, session = await self._db.read(check)
        expire_time = await self._db.write(redeem, lock_key=session.project_id)
        return internal.RedeemTicketResponse(
            cookie=cookie, expire_time=views.timestamp(expire_time)
        )


def _create(
    tx: Transaction, caller: Principal, request: pb.CreatePreviewRequest, site: PreviewSite
) -> pb.Preview:
    sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
    fields.check_range(request.port, 1, limits.MAX_PORT, "port")
    path = request.path or "/"
    fields.check_text(path, limits.MAX_PREVIEW_PATH_LENGTH, "path")
    if not path.startswith("/"):
        raise fields.invalid("path", "must begin with '/'")
    seconds: float = limits.MAX_PREVIEW_SECONDS
    if request.HasField("ttl"):
        seconds = fields.seconds(request.ttl, 1, limits.MAX_PREVIEW_SECONDS, "ttl")
    count = sa.select(sa.func.count()).select_from(Preview).where(*_live(tx, sandbox))
    if (tx.sql.scalar(count) or 0) >= limits.MAX_PREVIEWS_PER_SANDBOX:
        raise ServiceError(
            Reason.QUOTA_EXCEEDED,
            f"the sandbox has {limits.MAX_PREVIEWS_PER_SANDBOX} previews; revoke some first",
        )
    session = open_session(tx, caller, sandbox, SESSION_KIND_PORT, port=request.port)
    ticket = secrets.token_urlsafe(32)
    preview = Preview(
        session_id=session.id,
        project_id=session.project_id,
        label=new_label(request.port),
        public=request.public,
        subject=caller.subject,
        credential_id=caller.credential_id,
        ticket_hash=b"" if request.public else digest(ticket),
        expire_time=tx.now + seconds,
    )
    tx.sql.add(preview)
    view = _view(preview, session, site)
    if request.public:
        view.url = view.origin + quote(path, safe="/?#&=%+:@,;")
    else:
        view.url = site.ticket_url(preview.label, ticket, path)
    return view


def _live(tx: Transaction, sandbox: Sandbox) -> list[sa.ColumnElement[bool]]:
    sessions = sa.select(Session.id).where(
        Session.sandbox_id == sandbox.id, Session.revoked == sa.false()
    )
    return [Preview.session_id.in_(sessions), Preview.expire_time > tx.now]


def _find(tx: Transaction, label: str) -> tuple[Preview, Session]:
    query = (
        sa.select(Preview, Session)
        .join(Session, Session.id == Preview.session_id)
        .join(Sandbox, Sandbox.id == Session.sandbox_id)
        .where(Preview.label == label, Preview.expire_time > tx.now)
        .where(Session.revoked == sa.false(), Sandbox.state != State.DELETED)
    )
    if (found := tx.sql.execute(query).first()) is None:
        raise ServiceError(
            Reason.NOT_FOUND, "there is no such preview; it may have expired or been revoked"
        )
    return found[0], found[1]


def _view(preview: Preview, session: Session, site: PreviewSite) -> pb.Preview:
    origin = site.origin(preview.label)
    return pb.Preview(
        session_id=session.id,
        sandbox_id=session.sandbox_id,
        port=session.port,
        url=f"{origin}/",
        origin=origin,
        public=preview.public,
        expire_time=views.timestamp(preview.expire_time),
    )


def _bad_ticket() -> ServiceError:
    return ServiceError(
        Reason.UNAUTHENTICATED,
        "this link has been used, or is incomplete; get a new one with `sandmesh preview`",
    )
