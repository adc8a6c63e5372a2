"""Real Chromium on the console, which records all that no page of it may ever do."""

import contextlib
import shutil
from urllib.parse import urlsplit

from playwright.sync_api import Browser, Page, expect, sync_playwright

from sandmesh import Client
from sandmesh_checks.harness.waiting import DEFAULT_TIMEOUT_SECONDS
from sandmesh_gateway.console.pages import BUILT
from tests.ports.browser import _FLAGS as FLAGS

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
# A name for this machine that browsers do not trust as they do `localhost`.
PLAIN_HOST = "console.test"
_TIMEOUT_MS = DEFAULT_TIMEOUT_SECONDS * 1000
# Chromium logs each request that fails, as while a gateway restarts, and a header that it honours
# only on HTTPS and localhost.
_BROWSERS_OWN = ("Failed to load resource", "The Cross-Origin-Opener-Policy header has been")
_WATCH = """
addEventListener("securitypolicyviolation", (event) =>
  console.error(`violation of ${event.violatedDirective}: ${event.blockedURI} ${event.sample}`));
"""
# Headless Chromium shows every tab, so a test must say when one is hidden.
_SET_VISIBILITY = """(state) => {
  Object.defineProperty(document, "visibilityState", { value: state, configurable: true });
  document.dispatchEvent(new Event("visibilitychange", { bubbles: true }));
}"""


@contextlib.contextmanager
def chromium(*more_flags):
    program = shutil.which("chromium")
    assert program, "chromium is missing; run scripts/setup --tests"
    assert (BUILT / "index.html").exists(), "the console is not built; run scripts/build-console"
    expect.set_options(timeout=_TIMEOUT_MS)
    flags = [*FLAGS, f"--host-resolver-rules=MAP {PLAIN_HOST} 127.0.0.1", *more_flags]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        yield browser


class Profile:
    """One person's browser, with its own storage and connections."""

    def __init__(self, browser: Browser, url: str, data_url: str) -> None:
        self.url = url
        # The hosts, with their ports, that a page may ask.
        self.hosts = {urlsplit(each).netloc for each in (url, data_url)}
        self.faults = []
        self.requests = []
        self.context = browser.new_context(viewport=DESKTOP)
        self.context.set_default_timeout(_TIMEOUT_MS)
        self.context.add_init_script(_WATCH)
        self.context.on("request", lambda request: self.requests.append(request.url))
        self.context.on("weberror", lambda error: self.faults.append(error.error.stack))
        self.context.on("console", self._on_message)
        self.context.on("dialog", self._on_dialog)

    def open(self, path="/"):
        page = self.context.new_page()
        page.goto(f"{self.url}/console{path}")
        return page

    def enter(self, client: Client, path: str = "/sandboxes") -> Page:
        """Opens a view by a link that logs in as the client."""
        page = self.open(f"{path}#{urlsplit(client.console_link()).fragment}")
        expect(page.get_by_role("main").get_by_role("heading", level=1)).to_be_visible()
        return page

    def calls(self, method):
        return sum(url.endswith(f"/{method}") for url in self.requests)

    def close(self):
        self.context.close()
        foreign = {
            url
            for url in self.requests
            if urlsplit(url).netloc not in self.hosts and not url.startswith("blob:")
        }
        assert not foreign, f"the browser asked other hosts: {foreign}"
        assert not self.faults, self.faults

    def _on_message(self, message):
        if message.type == "error" and not message.text.startswith(_BROWSERS_OWN):
            self.faults.append(message.text)

    def _on_dialog(self, dialog):
        self.faults.append(f"a script opened a {dialog.type}: {dialog.message}")
        dialog.dismiss()


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def follow(scope, name):
    scope.get_by_role("link", name=name, exact=True).click()


def row(page, text):
    return page.get_by_role("row").filter(has_text=text)


def submit(page, action, fields=None):
    """Fills the open dialog's fields, by label, and waits until its action has closed it."""
    dialog = page.get_by_role("dialog")
    fill(dialog, fields or {})
    title = dialog.get_by_role("heading", level=2).inner_text()
    press(dialog, action)
    expect(page.get_by_role("dialog", name=title, exact=True)).to_have_count(0)


def fill(scope, fields):
    for label, value in fields.items():
        scope.get_by_label(label, exact=True).fill(value)


def log_in(scope, username, password):
    fill(scope, {"Username": username, "Password": password})
    press(scope, "Log in")


def downloaded(page, scope, button):
    with page.expect_download() as download:
        press(scope, button)
    return download.value


def set_visibility(page, state):
    page.evaluate(_SET_VISIBILITY, state)


def start_terminal(page):
    """Presses the button, waits for the prompt, and returns the rows of the screen."""
    press(page, "Start a terminal")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("$")
    return screen


def type_line(page, line):
    page.keyboard.insert_text(line)
    page.keyboard.press("Enter")
