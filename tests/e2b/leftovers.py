"""Removes what builds through the E2B API leave on the shared stack."""

import contextlib
from collections.abc import Iterator

from tests.gateway.api import Api


def delete_uploads(stack, api: Api, token: str) -> None:
    """Deletes those of the token's project, which would otherwise be kept for an hour."""
    for path in list((stack.home / "controller/uploads").iterdir()):
        assert api.http("DELETE", f"/v1/uploads/{path.name}", token).reason in ("OK", "NOT_FOUND")


@contextlib.contextmanager
def deleting_what_is_built(stack, client) -> Iterator[None]:
    before = {template.digest for template in client.templates.list()}
    try:
        yield
    finally:
        for digest in {each.digest for each in client.templates.list() if each.provenance} - before:
            client.templates.delete(digest)
        with contextlib.closing(Api(stack.url, stack.data_url)) as api:
            delete_uploads(stack, api, api.exchange(stack.api_key)["accessToken"])
