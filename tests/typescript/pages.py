"""A web page that has the packed SDK, in real Chromium."""

import contextlib
import functools
import http.server
import re
import shutil
import threading

from playwright.sync_api import sync_playwright

from tests.ports.browser import _FLAGS as FLAGS
from tests.support.programs import ROOT
from tests.typescript import packed

# Not localhost, so the page lacks what browsers keep for secure ones, such as `crypto.subtle`.
HOST = "app.test"


@contextlib.contextmanager
def open_page(project, site):
    """Bundles `scenarios/in-page.ts` and the manual's page into `site`, and opens that."""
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
            opened = browser.new_page(ignore_https_errors=True)
            opened.goto(f"http://{HOST}:{server.server_port}/")
            yield opened
        finally:
            server.shutdown()


def call(page, name, *arguments):
    script = "async ([name, given]) => (await import('/in-page.js'))[name](...given)"
    return page.evaluate(script, [name, arguments])
