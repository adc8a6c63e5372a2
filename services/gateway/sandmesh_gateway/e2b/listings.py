"""The route that lists sandboxes, and the pages of any list."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.paging import MAX_PAGE_SIZE
from sandmesh_gateway.e2b import limits, metadata, views
from sandmesh_gateway.e2b.bodies import Body, parse_query
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply


class Paged(Body):
    """The query parameters of any list."""

    limit: Annotated[int, Field(ge=1, le=MAX_PAGE_SIZE)] = limits.DEFAULT_PAGE_SIZE
    next_token: str = ""


class Filters(Paged):
    """The query parameters of the list of sandboxes."""

    metadata: str = ""
    state: str = "running,paused"
    order: Literal["asc", "desc"] = "desc"
    started_after: AwareDatetime | None = None
    template: str = ""

    def states(self) -> list[int]:
        names = set(self.state.split(","))
        if not names <= views.STATES.keys():
            raise invalid("state takes `running` and `paused`")
        return [state for name in names for state in views.STATES[name]]

    def accepts(self, sandbox: pb.Sandbox) -> bool:
        """Whether a sandbox passes the filters that the native list does not have."""
        after, started = self.started_after, sandbox.create_time.ToMicroseconds() / 1e6
        if after is not None and started < after.timestamp():
            return False
        return not self.template or self.template in (sandbox.template, sandbox.snapshot)


def page(items: list[views.Json], next_token: str) -> Reply:
    return json_reply(200, items, *([("x-next-token", next_token)] if next_token else []))


async def sandboxes(account: Account, exchange: Exchange, _: str) -> Reply:
    filters = parse_query(Filters, exchange.query)
    found: list[views.Json] = []
    token, wanted = filters.next_token, metadata.parse_filter(filters.metadata)
    while True:
        listed = await account.native.call(
            "ListSandboxes",
            **metadata.native_filters(wanted),
            state=filters.states(),
            newest_first=filters.order == "desc",
            page_size=filters.limit,
            page_token=token,
        )
        found += map(views.detail, filter(filters.accepts, listed.sandboxes))
        token = listed.next_page_token
        # A page may be short, but callers take an empty one for the end.
        if found or not token:
            return page(found, token)
