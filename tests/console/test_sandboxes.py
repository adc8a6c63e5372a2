"""The list of sandboxes, and one sandbox's life."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from sandmesh_checks.harness.vm_location import vmm_pid
from tests.console.browsing import fill, follow, press, row, start_terminal, submit, type_line


def state(page):
    return page.locator(".page-heading .badge")


def test_the_list_is_live_and_its_search_is_in_the_address(profile, client, box, labels):
    label = f"console={labels['console']}"
    page = profile.enter(client)
    expect(row(page, box.id)).to_be_visible()
    page.get_by_label("Filter by label").fill(label)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="No sandbox matches")).to_be_visible()

    made = client.create(alias="listed", labels=labels)
    expect(row(page, "listed")).to_contain_text("Running")
    press(page, "Paused")
    expect(row(page, "listed")).to_have_count(0)
    made.pause()
    expect(row(page, "listed")).to_contain_text("Paused")

    page.reload()
    expect(page.locator("tbody tr")).to_have_text([re.compile("listed")])
    page.go_back()
    page.go_back()
    expect(page.locator("tbody tr").first).to_contain_text("listed")
    page.get_by_label("Alias or id").fill(box.id)
    page.keyboard.press("Enter")
    expect(page.locator("tbody tr")).to_have_text([re.compile(box.id)])


def test_a_sandbox_is_created_parked_without_being_woken_and_deleted(profile, client, labels):
    page = profile.enter(client)
    page.get_by_role("button", name="New sandbox").first.click()
    fill(page, {"Alias": "not an alias", "Labels": f"console={labels['console']}"})
    press(page, "Create")
    expect(page.get_by_role("alert")).to_contain_text("alias")
    submit(page, "Create", {"Alias": "made-here"})
    expect(state(page)).to_have_text("Running")
    [box] = client.list(labels=labels)

    main = page.get_by_role("main")
    box.start("echo still-going; sleep 1000")
    follow(main, "Terminal")
    screen = start_terminal(page)
    type_line(page, "echo $((6 * 7))")
    expect(screen).to_contain_text("42")
    # From elsewhere, while the terminal streams.
    box.suspend()
    expect(state(page)).to_have_text("Suspended")
    page.reload()
    expect(screen).to_contain_text("42")
    follow(main, "Commands")
    row(page, "sleep 1000").get_by_role("link").click()
    expect(page.get_by_role("region", name="Output")).to_contain_text("still-going")
    follow(main, "Files")
    expect(main).to_contain_text("This sandbox is suspended")
    assert profile.calls("ListFiles") == 0
    assert box.state == "suspended"
    assert not [op for op in client.operations.list(sandbox_id=box.id) if op.verb == "wake"]

    press(page, "Wake it")
    expect(row(page, ".bashrc")).to_be_visible()
    press(page, "Delete")
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert box.state == "running"
    press(page, "Delete")
    submit(page, "Delete")
    assert box.state == "deleted"

    page.goto(f"{profile.url}/console/sandboxes/{box.id}")
    follow(page, "Read its report")
    expect(row(page, "sleep 1000")).to_contain_text("Lost")
    follow(page.get_by_role("navigation", name="Screens"), "Reports")
    expect(page.locator("tbody tr").first).to_contain_text("made-here")


@pytest.mark.slow
def test_a_sandbox_is_snapshotted_rolled_back_paused_and_forked(profile, client, labels):
    box = client.create(labels=labels)
    box.files.write("notes", "before")
    page = profile.enter(client, f"/sandboxes/{box.id}/snapshots")
    press(page, "Take a snapshot")
    submit(page, "Take snapshot", {"Alias": "known-good"})
    box.files.write("notes", "after")
    press(row(page, "known-good"), "Roll back")
    assert box.files.read_text("notes") == "after"
    submit(page, "Roll back")
    assert box.files.read_text("notes") == "before"
    press(row(page, "known-good"), "Delete known-good")
    submit(page, "Delete")
    assert client.snapshots.list(labels=labels) == []

    for action, reached in (("Pause", "Paused"), ("Suspend", "Suspended"), ("Wake", "Running")):
        press(page, action)
        expect(state(page)).to_have_text(reached)
    press(page, "Fork")
    submit(page, "Fork")
    [child] = [each for each in client.list(labels=labels) if each != box]
    expect(page.get_by_role("heading", level=1)).to_have_text(child.id)
    assert child.files.read_text("notes") == "before"


@pytest.mark.slow
def test_a_failure_shows_its_cause_and_a_restart_mends_it(profile, client, stack, labels):
    box = client.create(labels=labels)
    page = profile.enter(client, f"/sandboxes/{box.id}")
    os.kill(vmm_pid(stack, box), signal.SIGKILL)
    expect(state(page)).to_have_text("Failed")
    expect(page.get_by_role("alert")).to_contain_text(box.refresh().failure.message.split("\n")[0])
    press(page, "Restart")
    submit(page, "Restart")
    expect(state(page)).to_have_text("Running")


@pytest.mark.slow
def test_charts_show_what_a_sandbox_uses(profile, client, labels):
    box = client.create(labels=labels)
    box.start("while :; do :; done")
    page = profile.enter(client, f"/sandboxes/{box.id}")
    expect(
        page.get_by_role("img", name=re.compile(r"CPU over time.*peak [1-9]\d+%"))
    ).to_be_visible()
    expect(page.get_by_role("img", name=re.compile(r"Memory over time.*MiB"))).to_be_visible()
    box.pause()
    expect(page.get_by_role("region", name="CPU")).to_contain_text(re.compile(r"% at \d+:\d+"))


@pytest.mark.slow
def test_watching_a_command_and_a_terminal_lets_a_sandbox_go_idle(profile, client, labels):
    box = client.create(labels=labels)
    quiet, shell = box.start("echo watched; sleep 1000"), box.start(["bash"], pty=True)
    page = profile.enter(client, f"/sandboxes/{box.id}/commands/{quiet.id}")
    terminal = profile.open(f"/sandboxes/{box.id}/terminal?process={shell.id}")
    expect(page.get_by_role("region", name="Output")).to_contain_text("watched")
    expect(terminal.locator(".xterm-rows")).to_contain_text("$")
    box.update(idle_timeout=5, idle_action="pause")
    expect(state(page)).to_have_text("Paused")
