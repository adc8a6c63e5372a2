"""The routes of named snapshots, which E2B counts among templates."""

from pydantic import Field

from sandmesh.v1.snapshots_pb2 import Snapshot
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import views
from sandmesh_gateway.e2b.bodies import Body, parse, parse_query
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.listings import Paged, page
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply


class _New(Body):
    name: str | None = None
    memory: bool = True


class _Filters(Paged):
    sandbox_id: str = Field("", alias="sandboxID")
    name: str = ""


async def create(account: Account, exchange: Exchange, sandbox_id: str) -> Reply:
    native, new = account.native, parse(_New, await exchange.body())
    spec = Snapshot(sandbox_id=sandbox_id, alias=new.name or "", disk_only=not new.memory)
    made = await native.wait_for(await native.call("CreateSnapshot", snapshot=spec), Snapshot())
    return json_reply(201, views.snapshot(made))


async def find(account: Account, exchange: Exchange, _: str) -> Reply:
    native, filters = account.native, parse_query(_Filters, exchange.query)
    if not filters.name:
        listed = await native.call(
            "ListSnapshots",
            sandbox_id=filters.sandbox_id,
            page_size=filters.limit,
            page_token=filters.next_token,
        )
        return page(list(map(views.snapshot, listed.snapshots)), listed.next_page_token)
    found = await named(native, filters.name)
    is_wanted = found is not None and filters.sandbox_id in ("", found.sandbox_id)
    return page([views.snapshot(found)] if found and is_wanted else [], "")


async def named(native: NativeClient, name: str) -> Snapshot | None:
    """The snapshot that has this id or name, if there is one."""
    try:
        found: Snapshot = await native.call("GetSnapshot", snapshot_id=name)
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND:
            raise
        return None
    return found
