"""What must work in a sandbox, however the chart was installed."""

import contextlib
import shlex

from playwright.sync_api import expect

from sandmesh import Sandbox
from tests.console import browsing
from tests.kubernetes.release import Release

_SERVER = "python3 -m http.server --bind 127.0.0.1 --directory /tmp 8000"
_LISTENS = "until curl -s -o /dev/null 127.0.0.1:8000; do sleep 0.2; done"


def check_preview(release: Release, box: Sandbox) -> None:
    box.files.write("/tmp/page.txt", box.id)
    server = box.start(_SERVER)
    box.run(_LISTENS, timeout=120)
    curl = ["curl", "-qsSfL", "-m", "60", "--cookie", "", box.preview(8000, path="/page.txt").url]
    if release.ca_file:
        curl += ["--cacert", str(release.ca_file)]
    assert release.shell.run(shlex.join(curl)) == box.id
    server.kill()


def check_https(release: Release, box: Sandbox) -> None:
    """The sandbox allows `allowed.test`."""
    internet = release.cluster.internet
    before = len(internet.seen(name="allowed.test"))
    fetched = box.run("curl -sSf -m 60 -o /dev/null https://allowed.test/")
    assert fetched.exit_code == 0, fetched.stderr
    assert len(internet.seen(name="allowed.test")) > before


def check_console(release: Release, box: Sandbox) -> None:
    """The image's console logs in, and reaches the sandbox through the data plane's own address."""
    with (
        release.client() as client,
        browsing.chromium("--ignore-certificate-errors") as browser,
        contextlib.closing(browsing.Profile(browser, release.url, release.data_url)) as profile,
    ):
        page = profile.enter(client, f"/sandboxes/{box.id}/terminal")
        screen = browsing.start_terminal(page)
        browsing.type_line(page, "echo is-$((6 * 7)); exit")
        expect(screen).to_contain_text("is-42")
        browsing.follow(page, "Files")
        with page.expect_file_chooser() as chooser:
            browsing.press(page, "Upload")
        name = f"upload-{len(box.files.list('.'))}"
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": b"sent"})
        expect(browsing.row(page, name)).to_be_visible()
    assert box.files.read(name) == b"sent"
