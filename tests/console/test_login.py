"""The three ways in, what each identity is offered, and a login's end."""

import contextlib
import json
import re
import time
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from sandmesh import AuthenticationError, Client
from tests.console.browsing import PLAIN_HOST, Profile, fill, follow, log_in, press, row, submit
from tests.console.conftest import PASSWORD
from tests.gateway.deployment import deploy
from tests.tokens.fake_provider import CLIENT_ID, CLIENT_SECRET, fake_provider


def account(page):
    return page.get_by_role("group", name="Account")


def ended(page):
    return page.get_by_role("dialog", name="Your login has ended")


def test_a_password_opens_the_view_that_was_asked_for_and_logging_out_revokes_it(profile, stack):
    page = profile.open("/workers")
    log_in(page, stack.admin_name, "not the password")
    expect(page.get_by_role("alert")).to_contain_text("password")
    with page.expect_request("**/GetIdentity") as asked:
        log_in(page, stack.admin_name, stack.admin_password)
    expect(page.get_by_role("heading", name="Workers")).to_be_visible()
    assert profile.context.cookies() == []

    token = asked.value.headers["authorization"].removeprefix("Bearer ")
    with page.expect_response("**/Logout"):
        press(page, "Log out")
    expect(page.get_by_label("Password")).to_be_visible()
    assert token not in page.evaluate("JSON.stringify(localStorage)")
    with Client(url=stack.url, access_token=token) as old, pytest.raises(AuthenticationError):
        old.identity()


def test_a_link_works_once_and_a_keys_link_is_no_admin(profile, client):
    link, page = client.console_link(), profile.context.new_page()
    page.goto(link)
    expect(account(page)).to_contain_text("API key")
    assert "ticket" not in page.url
    follow(page, "Audit log")
    expect(page.get_by_role("main")).to_contain_text("needs an admin")

    press(page, "Log out")
    expect(page.get_by_label("Password")).to_be_visible()
    assert client.identity().api_key_id
    # Only the hash changes.
    page.evaluate("hash => { location.hash = hash }", urlsplit(link).fragment)
    expect(page.get_by_role("alert")).to_contain_text("This link did not log you in")
    assert "ticket" not in page.url


def test_a_link_of_someone_else_asks_before_it_switches(profile, operator, stack, add_user):
    viewer, name = add_user("viewer")
    page = profile.enter(operator, "/keys")
    expect(page.get_by_role("table")).to_be_visible()
    for answer, who in (("Stay", stack.admin_name), ("Switch", name)):
        page.evaluate("hash => { location.hash = hash }", urlsplit(viewer.console_link()).fragment)
        expect(page.get_by_role("dialog")).to_contain_text(name)
        press(page.get_by_role("dialog"), answer)
        expect(page.get_by_role("dialog")).to_have_count(0)
        expect(account(page)).to_contain_text(who)
    expect(page.get_by_role("table")).to_have_count(0)


def test_a_viewer_reads_and_is_told_why_it_may_do_no_more(profile, box, add_user):
    viewer, _ = add_user("viewer")
    box.run("echo $((6 * 7))-private; getent hosts viewer.example.com")
    page = profile.enter(viewer, f"/sandboxes/{box.id}")
    main = page.get_by_role("main")
    for action in ("Pause", "Suspend", "Fork", "Restart", "Delete"):
        expect(main.get_by_role("button", name=action, exact=True)).to_be_disabled()
    main.get_by_role("button", name="Delete", exact=True).click(force=True)
    expect(page.get_by_role("status", name="Messages")).to_contain_text("write scope")
    expect(page.get_by_role("dialog")).to_have_count(0)

    for tab in ("Terminal", "Files", "Changes", "Previews"):
        follow(main, tab)
        expect(main).to_contain_text("needs the exec scope")
    follow(main, "Commands")
    row(page, "viewer.example.com").get_by_role("link").click()
    expect(main).to_contain_text("needs the exec scope")
    expect(main).not_to_contain_text("42-private")
    follow(main, "Network")
    expect(row(page, "viewer.example.com").first.get_by_role("button")).to_be_disabled()
    for screen in ("API keys", "Audit log"):
        follow(page, screen)
        expect(main).to_contain_text("needs an admin")
    assert profile.calls("CreateSession") == profile.calls("ListApiKeys") == 0


def test_a_revoked_login_is_renewed_over_the_same_view_and_keeps_what_was_typed(
    profile, operator, add_user
):
    member, name = add_user("member")
    page = profile.enter(member)
    page.get_by_role("button", name="New sandbox").first.click()
    fill(page, {"Alias": "half-typed"})

    member.logout()
    expect(ended(page)).to_be_visible()
    for _ in range(3):
        page.keyboard.press("Escape")
        expect(ended(page)).to_be_visible()
    log_in(ended(page), name, PASSWORD)
    expect(ended(page)).to_have_count(0)
    expect(page.get_by_label("Alias", exact=True)).to_have_value("half-typed")

    # Someone else, by a link in another tab, must ask first, and gets nothing of this.
    operator.users.update(name, role="viewer")
    expect(ended(page)).to_be_visible()
    other = profile.open(f"/#{urlsplit(operator.console_link()).fragment}")
    question = other.get_by_role("dialog", name="Switch to another login?")
    expect(question).to_be_visible()
    expect(page.get_by_label("Alias", exact=True)).to_have_value("half-typed")
    press(question, "Switch")
    expect(account(page)).not_to_contain_text(name)
    expect(page.get_by_role("dialog")).to_have_count(0)


@pytest.fixture(scope="module")
def provider():
    with fake_provider() as running:
        yield running


@pytest.fixture(scope="module")
def deployment(provider):
    """A gateway and a token service with OIDC, which is all that the screen of keys needs."""
    client = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
    with deploy(oidc_issuer=provider.url, **client) as running:
        with Client(url=running.settings.management_url, access_token=running.operator) as admin:
            admin.users.create("ada@example.com", role="admin", oidc=True)
        provider.person = {"sub": "ada", "email": "ada@example.com"}
        yield running


@pytest.fixture
def remote(browser, deployment, provider):
    """A browser on plain HTTP that is not localhost, where it has no `crypto.subtle`."""
    settings = deployment.settings
    url = settings.management_url.replace("127.0.0.1", PLAIN_HOST)
    with contextlib.closing(Profile(browser, url, settings.data_plane_url)) as fresh:
        fresh.hosts.add(urlsplit(provider.url).netloc)
        yield fresh


@pytest.mark.slow
def test_oidc_logs_in_and_renews_an_expired_login_from_another_tab(remote, deployment):
    page = remote.open("/keys")
    assert page.evaluate("crypto.subtle") is None
    press(page, "Log in with single sign-on")
    expect(account(page)).to_contain_text("ada@example.com")
    expect(page).to_have_url(re.compile("/console/keys$"))
    press(page, "New key")
    fill(page, {"Name": "half-typed"})

    # From another tab, its token becomes one of the same login that expires in two seconds.
    other, expiry = remote.open("/keys"), int(time.time()) + 2
    stored = json.loads(other.evaluate("localStorage['sandmesh.login']"))
    stored |= {"token": deployment.resign(stored["token"], exp=expiry), "expires": expiry * 1000}
    other.evaluate("text => { localStorage['sandmesh.login'] = text }", json.dumps(stored))
    other.close()
    expect(ended(page)).to_be_visible()
    press(ended(page), "Log in with single sign-on")
    expect(ended(page)).to_have_count(0)
    submit(page, "Create")
    submit(page, "Done")
    expect(row(page, "half-typed")).to_be_visible()


@pytest.mark.slow
def test_an_oidc_answer_that_this_browser_did_not_ask_for_is_refused(remote):
    page = remote.open("/callback?code=stolen&state=guessed")
    expect(page.get_by_role("alert")).to_contain_text("did not begin in this browser")
    assert remote.calls("LoginWithOidc") == 0
    assert "stolen" not in page.url
