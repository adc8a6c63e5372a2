"""An address alone does nothing, and a page that stays open is neither stale nor stuck."""

import re

import pytest
from playwright.sync_api import expect

from tests.console.browsing import (
    DESKTOP,
    PHONE,
    follow,
    press,
    row,
    start_terminal,
    submit,
    type_line,
)

pytestmark = pytest.mark.slow

_SKIP_AHEAD = "ms => { const now = Date.now; Date.now = () => now() + ms }"
_REFUSAL = {
    "content-type": "application/grpc-web+proto",
    "access-control-allow-origin": "*",
    "access-control-expose-headers": "*",
    "grpc-status": "9",
    "grpc-message": "a simulated fault",
}


def test_a_link_starts_no_process_and_types_nothing(profile, client, box):
    deep = "/tmp" + "/d" * 12
    box.files.mkdir(deep, parents=True)
    page = profile.enter(client, f"/sandboxes/{box.id}/changes")
    expect(page.get_by_role("button", name="Compare", exact=True)).to_be_visible()
    page.set_viewport_size(PHONE)
    expect(page.get_by_role("link", name="Changes")).to_be_in_viewport(ratio=1)
    page.set_viewport_size(DESKTOP)
    page.goto(f"{profile.url}/console/sandboxes/{box.id}/files?user=root&path={deep}")
    expect(page.get_by_role("main")).to_contain_text("in the sandbox as root")
    assert profile.calls("ListChanges") == profile.calls("CreateSession") == 0
    press(page, "Open")
    expect(page.get_by_role("navigation", name="Path")).to_have_text("/…" + "d" * 12)

    asks = r"stty -echo; echo ready; read; printf '\e[c'; echo asked; read got; echo got=$got."
    agents = box.start(asks, pty=True)
    page.goto(f"{profile.url}/console/sandboxes/{box.id}/terminal?process={agents.id}")
    screen = page.locator(".xterm-rows")
    expect(screen).to_contain_text("ready")
    expect(page.locator(".command-line")).to_contain_text("stty -echo")
    # The first read is of old output, whose questions never get an answer.
    with page.expect_request("**/ReadOutput"):
        pass
    agents.write(b"\n")
    expect(screen).to_contain_text("asked")
    type_line(page, "typed")
    expect(screen).to_contain_text("got=typed.")

    piped = box.start("true")
    page.goto(f"{profile.url}/console/sandboxes/{box.id}/terminal?process={piped.id}")
    expect(page).to_have_url(re.compile(f"/commands/{piped.id}$"))


def test_an_open_page_needs_no_more_files_and_reads_on_after_an_error(profile, client, box):
    page = profile.enter(client, f"/sandboxes/{box.id}/terminal")
    # As after an upgrade.
    page.route("**/assets/*.js", lambda route: route.fulfill(status=404))
    screen = start_terminal(page)
    type_line(page, "echo is-$((6 * 7))")
    expect(screen).to_contain_text("is-42")
    page.unroute_all()

    output = page.get_by_role("region", name="Output")
    for path, shown in (
        (page.url.replace("terminal?process=", "commands/"), output),
        (page.url, screen),
    ):
        page.route("**/ReadOutput", lambda route: route.fulfill(headers=_REFUSAL))
        page.goto(path)
        expect(page.get_by_role("alert")).to_contain_text("a simulated fault")
        page.unroute("**/ReadOutput")
        press(page, "Try again")
        expect(shown).to_contain_text("is-42")


def test_a_page_that_was_left_alone_is_read_again_at_the_first_input(profile, client):
    page = profile.enter(client, "/secrets")
    expect(page.get_by_role("status", name="Loading")).to_have_count(0)
    client.secrets.create("meanwhile", "hush", hosts=["api.example.com"])
    page.evaluate(_SKIP_AHEAD, 11 * 60_000)
    page.mouse.move(400, 400)
    press(row(page, "meanwhile"), "Delete meanwhile")
    submit(page, "Delete")


def test_reports_appear_as_sandboxes_are_deleted_and_can_be_deleted(profile, client, labels):
    box = client.create(labels=labels)
    page = profile.enter(client, f"/reports?label=console={labels['console']}")
    expect(page.get_by_role("heading", name="No report matches")).to_be_visible()
    box.delete()
    follow(page, box.id)
    press(page, "Delete")
    submit(page, "Delete")
    expect(page).to_have_url(re.compile("/reports$"))
    assert client.reports.list(labels=labels) == []
