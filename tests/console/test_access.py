"""Every screen can be used by keyboard, at a phone's width, in light and in dark."""

import pytest
from playwright.sync_api import expect

from tests.console.browsing import DESKTOP, PHONE, follow, press
from tests.support.programs import ROOT

# Not merely the page's width, since a card would clip what is too wide for it.
_TOO_WIDE = """() => [...document.querySelectorAll("main *, dialog *")]
  .filter((each) => !each.closest(".tabs, .xterm, thead"))
  .filter((each) => each.getBoundingClientRect().right > innerWidth + 1)
  .map((each) => each.outerHTML.slice(0, 120))"""
_VIOLATIONS = """async () => (await axe.run({ exclude: [".xterm"] }, { preload: false })).violations
  .flatMap((each) => each.nodes.map((node) => `${each.id}: ${node.html.slice(0, 160)}`))"""


@pytest.mark.slow
def test_the_keyboard_reaches_the_content_and_a_dialog_gives_the_focus_back(profile, client):
    page = profile.enter(client, "/secrets")
    page.keyboard.press("Tab")
    expect(page.get_by_role("link", name="Skip to content")).to_be_focused()
    page.keyboard.press("Enter")
    page.keyboard.press("Tab")
    button = page.get_by_role("button", name="New secret")
    expect(button).to_be_focused()
    expect(button).to_have_css("outline-style", "solid")
    page.keyboard.press("Enter")
    expect(page.get_by_label("Name", exact=True)).to_be_focused()
    page.keyboard.press("Escape")
    expect(button).to_be_focused()

    page.get_by_role("link", name="Workers").press("Enter")
    expect(page.get_by_role("main")).to_be_focused()
    expect(page).to_have_title("Workers · Sandmesh")


def test_a_phone_has_a_menu_and_the_theme_is_remembered(profile, client):
    page = profile.enter(client)
    page.set_viewport_size(PHONE)
    expect(page.get_by_role("link", name="Workers")).to_be_hidden()
    press(page, "Menu")
    press(page, "Dark")
    follow(page, "Workers")
    expect(page.get_by_role("link", name="Workers")).to_be_hidden()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 17, 16)")


@pytest.fixture(scope="module")
def screens(box):
    """Each screen's path, with long unbroken text to show."""
    long = "w" * 200
    box.update(alias="a" * 63, labels={"k" * 60: long})
    box.files.write(long, long)
    command = box.start(f"echo {long}; getent hosts {'h' * 60}.{'h' * 60}.example.com")
    command.wait()
    shell = box.start(["bash"], pty=True)
    box.preview(8000)
    tabs = (
        *("", "/commands", f"/commands/{command.id}", f"/terminal?process={shell.id}", "/files"),
        *(f"/files?path=/home/user/{long}", "/changes", "/network", "/previews", "/snapshots"),
    )
    return [
        *(f"/sandboxes/{box.id}{tab}" for tab in tabs),
        *("/sandboxes", "/reports", f"/reports/{box.id}", "/templates", "/policies", "/secrets"),
        *("/keys", "/workers", "/audit", "/no-such-screen"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("size", "scheme"), [(DESKTOP, "light"), (PHONE, "dark")])
def test_every_screen_fits_and_passes_an_accessibility_check(
    profile, operator, screens, size, scheme
):
    page = profile.enter(operator)
    page.set_viewport_size(size)
    page.emulate_media(color_scheme=scheme)
    # After a reload, Files and Changes do not wait for a click.
    page.reload()
    page.evaluate((ROOT / "node_modules/axe-core/axe.min.js").read_text())
    found = {}
    for path in screens:
        page.evaluate("path => history.pushState(null, '', path)", f"/console{path}")
        expect(page.get_by_role("heading", level=1)).to_be_visible()
        expect(page.get_by_role("status", name="Loading")).to_have_count(0)
        expect(page.get_by_role("alert")).to_have_count(0)
        if faults := page.evaluate(_TOO_WIDE) + page.evaluate(_VIOLATIONS):
            found[path] = faults
    assert found == {}
