"""A sandbox's files, changes and previews, all of which a hostile guest writes."""

import json
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.console.browsing import downloaded, follow, press, row, submit

MARKUP = "<img src=x onerror=alert(1)>"


def upload(page, name, content):
    with page.expect_file_chooser() as chooser:
        press(page, "Upload")
    chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})


def test_files_are_uploaded_replaced_only_on_request_downloaded_and_deleted(profile, client, box):
    box.files.mkdir("work")
    page = profile.enter(client, f"/sandboxes/{box.id}/files")
    press(page, "Open")
    follow(page, "work")
    expect(page.get_by_role("heading", name="This folder is empty")).to_be_visible()
    content = bytes(range(256)) * 4096
    upload(page, "data.bin", content)
    expect(row(page, "data.bin")).to_contain_text("1 MiB")
    assert downloaded(page, page, "Download data.bin").path().read_bytes() == content

    upload(page, "data.bin", b"new")
    expect(page.get_by_role("dialog")).to_contain_text("/home/user/work/data.bin")
    assert box.files.read("work/data.bin") == content
    submit(page, "Replace")
    assert box.files.read("work/data.bin") == b"new"

    press(page, "Delete data.bin")
    submit(page, "Delete")
    expect(row(page, "data.bin")).to_have_count(0)
    assert not box.files.exists("work/data.bin")


@pytest.mark.slow
def test_an_upload_that_is_refused_after_its_screen_was_left_says_so(profile, client, box):
    box.files.write("taken", "old")
    page, held = profile.enter(client, f"/sandboxes/{box.id}/files"), []
    press(page, "Open")
    expect(row(page, "taken")).to_be_visible()
    page.route("**/files/content?*", lambda route: held.append(route))
    with page.expect_request("**/files/content?*"):
        upload(page, "taken", b"new")
    follow(page, "Workers")
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    held[0].continue_()
    expect(page.get_by_role("alert")).to_contain_text("already has them: taken")
    assert box.files.read_text("taken") == "old"


def test_hostile_names_and_content_stay_text(profile, client, box):
    names = {
        f"{MARKUP}.html": f"{MARKUP}.html",
        "bill\u202efdp.exe": "bill⟨U+202E⟩fdp.exe",
        "two\nlines": "two⟨U+000A⟩lines",
        "%41 #?&+": "%41 #?&+",
    }
    for number, name in enumerate(names):
        box.files.write(f"odd/{name}", f"<script>alert({number})</script>", parents=True)
    page = profile.enter(client, f"/sandboxes/{box.id}/files?path=/home/user/odd")
    press(page, "Open")
    for number, shown in enumerate(names.values()):
        follow(page, shown)
        expect(page.locator(".file-text")).to_have_text(f"<script>alert({number})</script>")
        page.go_back()
    saved = downloaded(page, page, "Download bill⟨U+202E⟩fdp.exe")
    assert "\u202e" not in saved.suggested_filename
    assert page.get_by_role("main").locator("img, script").count() == 0


def test_hostile_labels_and_commands_stay_text(profile, client, box):
    box.update(labels={"note": MARKUP, "link": "javascript:alert(1)"})
    box.run(["echo", MARKUP, "a\u202eb\x1b[2J"])
    page = profile.enter(client)
    follow(page, f"note={MARKUP}")
    expect(page.locator("tbody tr")).to_have_count(1)
    for path in (f"/sandboxes/{box.id}/commands", f"/reports/{box.id}"):
        page.goto(f"{profile.url}/console{path}")
        expect(row(page, MARKUP)).to_contain_text("a⟨U+202E⟩b⟨U+001B⟩[2J")
        assert page.get_by_role("main").locator("img, [href^=javascript]").count() == 0


@pytest.mark.slow
def test_a_large_folder_comes_a_page_at_a_time(profile, client, box):
    box.run("mkdir /tmp/many; cd /tmp/many; seq -f 'file-%04g' 1 3000 | xargs touch")
    page = profile.enter(client, f"/sandboxes/{box.id}/files?path=/tmp/many")
    press(page, "Open")
    expect(page.locator("tbody tr")).to_have_count(100)
    press(page, "Next")
    expect(page.locator("tbody tr").first).to_contain_text("file-0101")
    press(page, "Previous")
    expect(page.locator("tbody tr").first).to_contain_text("file-0001")


@pytest.mark.slow
def test_changes_are_a_bounded_diff_with_hidden_characters_shown(profile, client, labels):
    box = client.create(labels=labels)
    box.files.write("app/a.py", "same\nold\n", parents=True)
    point = box.snapshot()
    box.files.write("app/a.py", f"same\n{MARKUP}\u202e\n")
    box.run("seq 100000 >app/b.txt; cd app; seq -f 'z%g' 300 | xargs touch")

    page = profile.enter(client, f"/sandboxes/{box.id}/changes?since={point.id}&path=app")
    press(page, "Compare")
    expect(page.locator(".diff-line.deleted code")).to_have_text("-old")
    expect(page.locator(".diff-line.added code").first).to_have_text(f"+{MARKUP}⟨U+202E⟩")
    expect(page.get_by_role("main")).to_contain_text("50 of 302")
    expect(page.get_by_role("main")).to_contain_text("99,801 more lines")
    patch = downloaded(page, page, "Download patch").path().read_text()
    assert patch == box.changes(since=point, diff=True, paths=["app"]).diff


def test_a_previews_page_can_neither_read_nor_use_the_login(profile, client, stack, box):
    # It asks only this test's own gateway, as any page could.
    probe = f"""<script type="module">
      const status = (path) => fetch({json.dumps(stack.url)} + path, {{ credentials: "include" }})
        .then((answer) => answer.status, () => "unreadable");
      document.body.textContent = JSON.stringify({{
        opener: window.opener, referrer: document.referrer, cookie: document.cookie,
        stored: localStorage.length, identity: await status("/v1/identity"),
      }});
    </script><body>"""
    box.files.write("site/index.html", probe, parents=True)
    server = box.start("python3 -u -m http.server 8000", cwd="site")
    next(iter(server.output()))

    page = profile.enter(client, f"/sandboxes/{box.id}/previews")
    press(page, "New preview")
    submit(page, "Create", {"Port": "8000"})
    with profile.context.expect_event("request", lambda r: "/v1/identity" in r.url) as asked:
        with profile.context.expect_page() as opened:
            follow(page, "Open")
        preview = opened.value
        expect(preview.locator("body")).to_contain_text("opener")
    assert json.loads(preview.locator("body").inner_text()) == {
        "opener": None,
        "referrer": "",
        "cookie": "",
        "stored": 0,
        "identity": "unreadable",
    }
    assert not {"authorization", "cookie"} & asked.value.all_headers().keys()
    profile.hosts.add(urlsplit(preview.url).netloc)
    [refusal] = profile.faults
    assert "CORS" in refusal
    profile.faults.clear()

    press(page, "Revoke")
    submit(page, "Revoke")
    assert box.previews() == []
