"""Terminals and commands' output: live, hostile, huge, in many tabs and through a restart."""

import hashlib
import re
import signal

import pytest
from playwright.sync_api import expect

from sandmesh_checks.harness.waiting import wait_until
from tests.console.browsing import (
    downloaded,
    follow,
    log_in,
    press,
    row,
    set_visibility,
    start_terminal,
    submit,
    type_line,
)
from tests.console.conftest import PASSWORD

FLOOD_BYTES = 50 << 20
FLOODS = {
    "lines": "yes 'a line of a build log, which is about as long as most are'",
    "one line": "tr '\\0' x </dev/zero",
    "binary": "head -c 1000003 /dev/urandom >/tmp/noise; while cat /tmp/noise; do :; done",
    "colours": "yes $'\\e[31ma\\e[32mb'",
}


def shell_of(box, page):
    return box.process(page.url.rpartition("=")[2])


def output(page):
    return page.get_by_role("region", name="Output")


@pytest.mark.slow
def test_a_terminal_has_colours_a_size_a_way_out_and_outlasts_a_reload(profile, client, box):
    page = profile.enter(client, f"/sandboxes/{box.id}/terminal")
    screen = start_terminal(page)
    type_line(page, r"kept=4; printf '\e[31m%s\e[38;2;1;200;3m%s\e[0m\n' RE''D TR''UE")
    expect(screen.get_by_text("RED", exact=True)).to_have_css("color", "rgb(255, 138, 128)")
    expect(screen.get_by_text("TRUE", exact=True)).to_have_css("color", "rgb(1, 200, 3)")

    page.reload()
    expect(screen).to_contain_text("REDTRUE")
    page.set_viewport_size({"width": 1000, "height": 900})
    page.locator(".xterm").click()
    page.keyboard.type("echo ${kept}2 rows=$(stty size)\n")
    expect(screen).to_contain_text(f"42 rows={screen.locator('> div').count()} ")

    page.keyboard.press("F6")
    expect(page.get_by_role("button", name="End", exact=True)).to_be_focused()
    page.keyboard.press("Enter")
    submit(page, "End")
    expect(page.get_by_role("main")).to_contain_text("Killed")


def test_a_terminal_answers_live_questions_only_and_obeys_no_other_sequence(profile, client, box):
    page = profile.enter(client, f"/sandboxes/{box.id}/terminal")
    screen, title = start_terminal(page), page.title()
    hostile = (
        r"\e]0;owned\a\e]52;c;b3duZWQ=\a\e]8;;https://example.com/\aLI''NK\e]8;;\a"
        r" <img src=x onerror=alert(1)>x\e[2000000000b\e[2000000000L\e[2000000000S\n"
    )
    type_line(page, rf"printf '{hostile}\e[c'; read -rsd c answer; echo got=${{answer#*[}}")
    expect(screen).to_contain_text("got=?1;2")
    screen.get_by_text("LINK").click(force=True, position={"x": 8, "y": 8})
    assert (page.title(), len(profile.context.pages)) == (title, 1)

    page.reload()
    expect(screen).to_contain_text("got=?1;2")
    page.locator(".xterm").click()
    # An answer to the old question would now stand before this, and spoil the command.
    type_line(page, "echo clean-$((6 * 7))")
    expect(screen).to_contain_text("clean-42")
    expect(screen).not_to_contain_text("2c")


def test_a_command_shows_its_output_as_it_comes_and_as_text(profile, client, box):
    page = profile.enter(client, f"/sandboxes/{box.id}/commands")
    page.get_by_label("Command", exact=True).fill(
        r"printf '<b>bold</b> \e[32mgreen\e[0m a\u202eb\n10%%\r99%%\n';"
        " until [ -e go ]; do sleep .1; done; echo went wrong >&2; exit 3"
    )
    page.keyboard.press("Enter")
    expect(output(page)).to_have_text("<b>bold</b> green a⟨U+202E⟩b\n99%")
    expect(output(page).get_by_text("green")).to_have_css("color", "rgb(123, 216, 143)")
    box.files.write("go", "")
    expect(output(page).locator(".stderr")).to_have_text("went wrong")
    expect(page.get_by_role("main")).to_contain_text("Exit 3")

    endless = box.start("sleep 1001")
    follow(page, "All commands")
    row(page, "sleep 1001").get_by_role("link").click()
    press(page, "Kill")
    submit(page, "Kill")
    assert endless.wait().signal == signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_output_leaves_the_page_small_and_answering(profile, client, box, kind):
    # It cannot end before the page has answered a click in the middle of it.
    half = f"({FLOODS[kind]}) 2>/dev/null | head -c {FLOOD_BYTES // 2}"
    flood = box.start(f"read; {half}; read; {half}; printf '\\n%4096s\\nlast words\\n'")
    page = profile.enter(client, f"/sandboxes/{box.id}/commands/{flood.id}")
    expect(output(page)).to_contain_text("No output yet")
    flood.write(b"\n")
    expect(output(page)).to_contain_text("Only the end is shown")
    press(page, "Kill")
    flood.write(b"\n")
    submit(page, "Cancel")
    expect(output(page)).to_contain_text("last words", timeout=240_000)

    assert page.evaluate("document.querySelectorAll('*').length") < 10_000
    assert page.evaluate("document.body.textContent.length") < 1 << 20
    devtools = profile.context.new_cdp_session(page)
    devtools.send("HeapProfiler.collectGarbage")
    heap = devtools.send("Runtime.getHeapUsage")
    assert heap["usedSize"] + heap["backingStorageSize"] < FLOOD_BYTES / 2

    saved = downloaded(page, page, "Download").path().read_bytes()
    assert len(saved) > FLOOD_BYTES
    assert hashlib.sha256(saved).digest() == hashlib.sha256(flood.wait().stdout).digest()


@pytest.mark.slow
def test_ctrl_c_ends_a_flood_in_a_terminal(profile, client, box):
    page = profile.enter(client, f"/sandboxes/{box.id}/terminal")
    screen = start_terminal(page)
    shell = shell_of(box, page)
    type_line(page, FLOODS["one line"])
    # An emulated guest's terminal is slow, so all 50 MiB are left to the benchmark.
    wait_until(lambda: shell.refresh().output_size > 8 << 20, timeout=240, interval=0.5)
    page.keyboard.press("Control+c")
    type_line(page, "clear; echo calm-$((6 * 7))")
    expect(screen).to_contain_text("calm-42")
    assert page.evaluate("document.querySelectorAll('*').length") < 10_000


@pytest.mark.slow
def test_eight_tabs_all_keep_working_and_a_hidden_one_asks_nothing(profile, client, box, labels):
    pages = [profile.enter(client, f"/sandboxes/{box.id}/terminal")]
    pages += [profile.open(f"/sandboxes/{box.id}/terminal") for _ in range(7)]
    screens = [start_terminal(page) for page in pages]
    for number, (page, screen) in enumerate(zip(pages, screens, strict=True)):
        type_line(page, f"read; echo tab-$(({number} + 10))")
        expect(screen).to_contain_text("read;")
    for page in pages:
        shell_of(box, page).write(b"\n")
    for number, screen in enumerate(screens):
        expect(screen).to_contain_text(f"tab-{number + 10}")

    for page in pages:
        follow(page.get_by_role("navigation", name="Screens"), "Sandboxes")
        expect(row(page, box.id)).to_be_visible()
    *shown, hidden = pages
    set_visibility(hidden, "hidden")
    asked = []
    hidden.on("request", lambda request: asked.append(request.url))
    made = client.create(labels=labels)
    for page in shown:
        expect(row(page, made.id)).to_contain_text("Running")
    assert asked == []
    set_visibility(hidden, "visible")
    expect(row(hidden, made.id)).to_contain_text("Running")


def test_a_killed_gateway_is_announced_and_loses_nothing_typed(profile, client, stack, box):
    counter = box.start("echo first; read; echo second")
    watcher = profile.enter(client, f"/sandboxes/{box.id}/commands/{counter.id}")
    expect(output(watcher)).to_have_text("first")
    page = profile.open(f"/sandboxes/{box.id}/terminal")
    screen = start_terminal(page)
    banner = page.get_by_text("The gateway is not answering")

    # A stopped supervisor cannot start the gateway again until the typing is done.
    stack.kill("supervisor", signal.SIGSTOP)
    try:
        stack.kill("gateway")
        expect(banner).to_be_visible()
        page.keyboard.type("echo once >>typed; echo lines=$(wc -l <typed)\n")
    finally:
        stack.kill("supervisor", signal.SIGCONT)
        stack.wait_healthy()
    expect(screen).to_contain_text("lines=1")
    expect(banner).to_have_count(0)
    counter.write(b"\n")
    expect(output(watcher)).to_have_text("first\nsecond")


def test_a_terminal_goes_on_after_a_new_login(profile, box, add_user):
    member, name = add_user("member")
    page = profile.enter(member, f"/sandboxes/{box.id}/terminal")
    screen = start_terminal(page)
    page.keyboard.type("echo half-")
    member.logout()
    log_in(page.get_by_role("dialog", name=re.compile("login has ended")), name, PASSWORD)
    expect(page.get_by_role("dialog")).to_have_count(0)
    type_line(page, "$((6 * 7))")
    expect(screen).to_contain_text("half-42")
