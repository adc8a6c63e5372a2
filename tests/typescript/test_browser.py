"""The packed SDK, bundled for a browser, in real Chromium on another origin than the stack's."""

import pytest

from sandmesh.v1 import sessions_pb2
from tests.typescript.pages import call, open_page


@pytest.fixture(scope="module")
def page(project, tmp_path_factory):
    with open_page(project, tmp_path_factory.mktemp("site")) as opened:
        yield opened


@pytest.fixture
def session(client, box):
    """What an application's backend would hand to its page."""
    request = sessions_pb2.CreateSessionRequest(sandbox_id=box.id, sandbox=True)
    made = client._connection.call(request, sessions_pb2.Session)
    return {"id": made.id, "url": made.url, "token": made.token}


def test_a_page_with_only_a_session_runs_commands(page, session):
    assert call(page, "commands", session) == {
        "secure": False,
        "text": "hello é\n",
        "exitCode": 3,
        "terminal": True,
        "error": ["ProcessStartError", "PROCESS_NOT_STARTED"],
    }


def test_a_page_uploads_and_downloads(page, session, box):
    seen = call(page, "files", session)
    assert seen.pop("sha256") == box.run("sha256sum '/tmp/a b+#&%.bin'").text.split()[0]
    assert seen == {
        "isSame": True,
        "mode": 0o600,
        "unpacked": "from pieces",
        "errors": ["FILE_NOT_FOUND", "ALREADY_EXISTS", "UNSUPPORTED"],
    }


def test_streams_that_are_left_free_their_connections(page, session):
    assert call(page, "leaveStreams", session) == "free\n"


def test_an_origin_that_is_not_allowed_is_told_what_to_set(page, stack):
    assert "SANDMESH_BROWSER_ORIGINS" in call(page, "manage", stack.url)


def test_the_manuals_page_runs(page, session):
    page.route("**/my-session", lambda route: route.fulfill(json=session))
    page.evaluate("import('/manual-page.js').then(() => null)")
    assert page.inner_text("body").strip() == "Linux"


@pytest.mark.slow
def test_a_page_loses_nothing_when_the_gateway_is_killed(page, session, stack):
    page.expose_function("killGateway", lambda: stack.kill("gateway"))
    assert call(page, "readAcrossKill", session).split() == [*map(str, range(1, 2001))]
    stack.wait_healthy()
