"""The network's decisions, and the screens of a project as a whole."""

import re

import pytest
from playwright.sync_api import expect

from sandmesh import AuthenticationError, Client
from sandmesh_checks.harness.internet import layout
from tests.console.browsing import fill, follow, press, row, submit


def rules(box):
    return [rule.text for rule in box.refresh().network_policy.effective_rules]


def test_a_denial_appears_with_its_reason_and_one_click_allows_the_rule_shown(
    profile, client, labels
):
    box = client.create(labels=labels, allow=["GET api.example.com"], deny=["closed.example.com"])
    before = rules(box)
    page = profile.enter(client, f"/sandboxes/{box.id}/network")
    expect(page.get_by_role("heading", name="No traffic yet")).to_be_visible()
    box.files.write(
        "ask.py",
        """import socket, sys
resolver = open("/etc/resolv.conf").read().split("nameserver")[1].split()[0]
for name in (b"wanted.example.com", b"closed.example.com", b"*.wide.example.com", b"<i>,a b.test"):
    question = b"".join(bytes([len(part)]) + part for part in name.split(b"."))
    with socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.sendto(b"\\0\\1\\1\\0\\0\\1" + bytes(6) + question + b"\\0\\0\\1\\0\\1", (resolver, 53))
        udp.recv(512)
# Whatever address is dialled on a web port, the sandbox's own proxy answers.
with socket.create_connection((sys.argv[1], 80)) as tcp:
    tcp.sendall(b"POST /v1/a,b HTTP/1.1\\r\\nHost: api.example.com\\r\\n\\r\\n")
    assert b" 403 " in tcp.recv(512)
""",
    )
    assert box.run(["python3", "ask.py", layout.CDN]).stderr == b""

    expect(row(page, "wanted.example.com")).to_contain_text("No rule allows it")
    expect(row(page, "closed.example.com")).to_contain_text("A deny rule wins")
    for hostile in ("wide.example.com", "<i>"):
        expect(row(page, hostile)).to_contain_text("No rule can allow")
    expect(page.get_by_role("table").get_by_role("button")).to_have_count(2)
    press(row(page, "No rule allows this method"), "Allow…")
    expect(page.get_by_role("dialog").locator(".exact")).to_have_text(
        "POST api.example.com:80/v1/a,b"
    )
    submit(page, "Cancel")

    press(row(page, "wanted.example.com"), "Allow…")
    shown = page.get_by_role("dialog").locator(".exact").inner_text()
    assert (shown, rules(box)) == ("wanted.example.com", before)
    submit(page, "Allow")
    assert sorted(rules(box)) == sorted([*before, shown])
    expect(row(page, "wanted.example.com")).to_contain_text("Now allowed")

    press(page, "Remove wanted.example.com")
    submit(page, "Remove")
    assert rules(box) == before


def test_a_key_is_shown_once_revoked_and_audited(profile, operator, stack):
    page = profile.enter(operator, "/keys")
    press(page, "New key")
    submit(page, "Create", {"Name": "from the console", "Only sandboxes labelled": "team=search"})
    secret = page.get_by_role("dialog").locator(".exact").inner_text()
    submit(page, "Done")
    assert secret not in page.content()
    with Client(url=stack.url, api_key=secret) as keyed:
        identity = keyed.identity()
        assert identity.sandbox_labels == {"team": "search"}
        press(row(page, identity.api_key_id), "Revoke")
        submit(page, "Revoke")
        with pytest.raises(AuthenticationError):
            keyed.identity()

    follow(page, "Audit log")
    latest = row(page, "RevokeApiKey").first
    expect(latest).to_contain_text(identity.api_key_id)
    expect(latest).to_contain_text(stack.admin_name)
    expect(row(page, "ListApiKeys")).to_have_count(0)


def test_a_secret_is_stored_rotated_and_deleted(profile, client):
    page = profile.enter(client, "/secrets")
    press(page, "New secret")
    expect(page.get_by_label("Value", exact=True)).to_have_attribute("type", "password")
    submit(page, "Create", {"Name": "from-console", "Value": "hush-1", "Hosts": "api.example.com"})
    press(row(page, "from-console"), "Rotate")
    submit(page, "Rotate", {"New value": "hush-2"})
    stored = client.secrets.get("from-console")
    assert (stored.version, list(stored.hosts)) == (2, ["api.example.com"])
    press(page, "Delete from-console")
    submit(page, "Delete")
    assert "from-console" not in [secret.name for secret in client.secrets.list()]


def test_a_policy_is_written_edited_and_deleted(profile, client):
    page = profile.enter(client, "/policies")
    press(page, "New policy")
    fill(page, {"Name": "from-console", "Allow": "ALL example.com"})
    press(page, "Create")
    expect(page.get_by_role("alert")).to_contain_text("ALL")
    submit(page, "Create", {"Allow": "GET a.example.com/v1", "Deny": "b.example.com"})
    press(row(page, "from-console"), "Edit")
    fill(page, {"Description": "edited"})
    client.policies.update("from-console", allow=["meanwhile.example.com"])
    press(page, "Save")
    expect(page.get_by_role("dialog")).to_contain_text("meanwhile.example.com")
    assert client.policies.get("from-console").description == ""
    submit(page, "Save")
    policy = client.policies.get("from-console")
    assert policy.description == "edited"
    assert list(policy.network_policy.allow) == ["GET a.example.com/v1"]
    assert list(policy.network_policy.deny) == ["b.example.com"]
    press(page, "Delete from-console")
    submit(page, "Delete")
    expect(row(page, "from-console")).to_have_count(0)


def test_a_worker_shows_its_capacity(profile, client, box):
    [worker] = client.workers.list()
    page = profile.enter(client, "/workers")
    card = page.get_by_role("region", name=worker.host)
    expect(card).to_contain_text("Healthy")
    expect(card.get_by_role("meter", name="Sandboxes")).to_have_attribute(
        "aria-valuetext", re.compile(rf"[1-9]\d* of {worker.capacity.sandboxes}")
    )


@pytest.mark.slow
def test_a_build_shows_its_log_live_and_its_failure(profile, client):
    page = profile.enter(client, "/templates")
    log = page.get_by_role("region", name="Build log")
    press(page, "Build a template")
    dockerfile = "FROM base\nRUN echo '<i>'step-$((6 * 7)) && sleep 1000"
    submit(page, "Build", {"Name": "from-console", "Dockerfile": dockerfile})
    expect(log).to_contain_text("<i>step-42")
    expect(page.locator(".page-heading .badge")).to_have_text("Building")
    press(page, "Cancel build")
    submit(page, "Cancel build")
    expect(page.get_by_role("alert")).to_contain_text("cancel")

    follow(page.get_by_role("main"), "Templates")
    press(page, "Build a template")
    submit(page, "Build", {"Name": "from-console", "Dockerfile": "FROM base\nENV MADE=here"})
    expect(page.locator(".page-heading .badge")).to_have_text("Succeeded", timeout=240_000)
    assert client.templates.get("from-console").env["MADE"] == "here"
    follow(page.get_by_role("main"), "Templates")
    press(page, "Delete from-console")
    submit(page, "Delete")
    assert "from-console" not in [template.name for template in client.templates.list()]
