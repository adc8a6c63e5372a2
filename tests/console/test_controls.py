"""The controls that are not a screen's main job."""

import re
import tarfile

import pytest
from playwright.sync_api import expect

from tests.console.browsing import downloaded, fill, follow, press, row, submit
from tests.console.copies import set_copies
from tests.templates.images import busybox_image
from tests.templates.registry import serve_registry

pytestmark = pytest.mark.slow


@pytest.fixture
def open_image(tmp_path):
    """An image that needs no login."""
    with serve_registry(tmp_path, is_open=True) as registry:
        yield registry.push("console/busybox", "1", busybox_image())


def create(page, client, labels, fields=None):
    """Submits the open form, and returns the sandbox that the page then shows."""
    submit(page, "Create", {"Labels": f"console={labels['console']}", **(fields or {})})
    expect(page).to_have_url(re.compile(r"/sandboxes/sbx_\w+$"))
    return client.get(page.url.rpartition("/")[2])


def build(page, source, fields):
    press(page, "Build a template")
    press(page, source)
    submit(page, "Build", fields)


def test_an_edit_of_alias_and_labels_keeps_what_changed_meanwhile(profile, client, box):
    box.update(labels={"kept": " spaced ", "gone": "1"})
    page = profile.enter(client, f"/sandboxes/{box.id}")
    press(page, "Edit")
    fill(page, {"Alias": "renamed", "Labels": "kept= spaced \nadded=2"})
    box.update(labels={"kept": " spaced ", "gone": "1", "meanwhile": "3"})
    submit(page, "Save")
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed")
    assert box.refresh().labels == {"kept": " spaced ", "added": "2", "meanwhile": "3"}


def test_a_rule_is_added_and_a_policy_is_shown_before_it_is_followed(profile, client, box):
    client.policies.create("followed", allow=["*.wide.example.com"])
    page = profile.enter(client, f"/sandboxes/{box.id}/network")
    press(page, "Add a rule")
    submit(page, "Allow", {"Rule": "db.example.com:5432"})
    assert list(box.refresh().network_policy.allow) == ["db.example.com:5432"]
    press(page, "Use a policy")
    page.get_by_label("Policy", exact=True).select_option("followed")
    expect(page.get_by_role("dialog")).to_contain_text("*.wide.example.com")
    submit(page, "Replace its rules")
    assert box.refresh().network_policy.name == "followed"
    box.set_policy(allow=[])
    client.policies.delete("followed")


def test_a_worker_is_cordoned_and_uncordoned(profile, operator):
    [worker] = operator.workers.list()
    page = profile.enter(operator, "/workers")
    try:
        for action, opposite in (("Cordon", "Uncordon"), ("Uncordon", "Cordon")):
            press(page, action)
            expect(page.get_by_role("button", name=opposite, exact=True)).to_be_visible()
            assert operator.workers.list()[0].cordoned == (action == "Cordon")
    finally:
        operator.workers.uncordon(worker.id)


def test_root_browses_and_downloads_a_folder_that_the_user_may_not(profile, client, box):
    box.files.write("/root/private/notes", "root's", parents=True, user="root")
    page = profile.enter(client, f"/sandboxes/{box.id}/files?path=/root/private")
    press(page, "Open")
    expect(page.get_by_role("alert")).to_contain_text(re.compile("permission", re.IGNORECASE))
    press(page, "Root")
    expect(row(page, "notes")).to_be_visible()
    saved = downloaded(page, page, "Download")
    assert saved.suggested_filename == "private.tar"
    with tarfile.open(saved.path()) as archive:
        [notes] = [member for member in archive if member.isfile()]
        assert archive.extractfile(notes).read() == b"root's"


def test_a_snapshot_and_a_sandbox_become_new_sandboxes(profile, client, labels):
    source = client.create(labels=labels)
    source.files.write("notes", "first")
    source.snapshot(labels=labels)
    page = profile.enter(client, f"/sandboxes/{source.id}/snapshots")
    press(page, "New sandbox")
    assert create(page, client, labels).files.read_text("notes") == "first"

    follow(page, "Templates")
    build(page, "A sandbox", {"Name": "copied", "Sandbox": source.id})
    # The list of templates learns of the build's end.
    follow(page.get_by_role("main"), "Templates")
    templates = page.get_by_role("table", name="Templates")
    expect(row(templates, "copied")).to_contain_text("Sandbox", timeout=240_000)
    press(row(templates, "copied"), "New sandbox")
    assert create(page, client, labels).files.read_text("notes") == "first"
    client.templates.delete("copied")


def test_an_image_becomes_a_template_and_a_sandbox(profile, client, labels, open_image):
    page = profile.enter(client, "/templates")
    build(page, "An image", {"Name": "pulled", "Image": open_image})
    expect(page.locator(".page-heading .badge")).to_have_text("Succeeded", timeout=240_000)
    digest = client.templates.get("pulled").digest
    press(page, "New sandbox")
    expect(page.get_by_label("Template", exact=True)).to_have_value("pulled")
    submit(page, "Cancel")
    # Without its name, the page still offers this build's own template.
    client.templates.tag("pulled", "renamed")
    client.templates.delete("pulled")
    press(page, "New sandbox")
    template = page.get_by_label("Template", exact=True)
    expect(template).to_have_value(digest)
    template.select_option(label="An image from a registry…")
    made = create(page, client, labels, {"Image": open_image})
    assert made.run("echo $GREETING").text == "hello from the image\n"
    client.templates.delete("renamed")


def test_the_list_of_sandboxes_turns_its_pages(profile, client, stack, labels):
    original = client.create(labels=labels)
    original.suspend()
    try:
        set_copies(stack, original.id, 50)
        page = profile.enter(client, f"/sandboxes?label=console={labels['console']}")
        rows = page.locator("tbody tr")
        expect(rows).to_have_count(50)
        first = rows.all_inner_texts()
        press(page, "Next")
        expect(rows).to_have_count(1)
        last_id = rows.get_by_role("link").first.inner_text()
        assert last_id not in "".join(first)
        press(page, "Previous")
        expect(rows).to_have_count(50)
    finally:
        set_copies(stack, original.id, 0)
