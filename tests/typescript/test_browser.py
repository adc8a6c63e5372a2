"""The packed SDK, bundled for a browser, in real Chromium on another origin than the stack's."""

import functools
import http.server
import re
import shutil
import threading

import pytest
from playwright.sync_api import sync_playwright

from sandmesh.v1 import sessions_pb2
from tests.ports.browser import _FLAGS as FLAGS
from tests.support.programs import ROOT
from tests.typescript import packed

# Not localhost, so the page lacks what browsers keep for secure ones, such as `crypto.subtle`.
HOST = "app.test"


@pytest.fixture(scope="module")
def page(project, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    manual = (ROOT / "docs/typescript.md").read_text().partition("## In a browser")[2]
    [example] = re.findall(r"^```ts\n(.*?)^```", manual, re.M | re.S)
    (project / "manual-page.ts").write_text(example)
    options = ("--bundle", "--format=esm", "--target=es2022", f"--outdir={site}")
    packed.run(packed.TOOLS / "esbuild", "in-page.js", "manual-page.ts", *options, cwd=project)
    assert not re.search(r"""["']node:""", (site / "in-page.js").read_text())
    (site / "index.html").write_text("<!doctype html><title>An application</title>")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=site)
    flags = [*FLAGS, f"--host-resolver-rules=MAP {HOST} 127.0.0.1"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        threading.Thread(target=server.serve_forever).start()
        try:
            opened = browser.new_page()
            opened.goto(f"http://{HOST}:{server.server_port}/")
            yield opened
        finally:
            server.shutdown()


@pytest.fixture
def session(client, box):
    """What an application's backend would hand to its page."""
    request = sessions_pb2.CreateSessionRequest(sandbox_id=box.id, sandbox=True)
    made = client._connection.call(request, sessions_pb2.Session)
    return {"id": made.id, "url": made.url, "token": made.token}


def call(page, name, *arguments):
    script = "async ([name, given]) => (await import('/in-page.js'))[name](...given)"
    return page.evaluate(script, [name, arguments])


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
