"""`sandmesh console`, and whom its link logs in."""

import json
import urllib.request

import pytest

from sandmesh import Client


@pytest.mark.parametrize("admin", [False, True])
def test_the_link_is_the_profiles_key_or_the_first_admin(stack, client, admin):
    # The admin's password must go to this machine's stack, and nowhere else.
    elsewhere = {"SANDMESH_URL": "http://127.0.0.1:9"} if admin else {}
    printed = stack.cli("console", *["--admin"] * admin, env=elsewhere)
    page, _, ticket = printed.stdout.strip().partition("#ticket=")
    assert (printed.returncode, page, printed.stderr) == (0, f"{stack.url}/console/", "")

    body = json.dumps({"ticket": ticket}).encode()
    with urllib.request.urlopen(f"{stack.url}/v1/tokens:loginWithTicket", body) as answer:
        token = json.load(answer)["accessToken"]
    with Client(stack.url, access_token=token) as browser:
        who = browser.identity()
    if admin:
        assert (who.user.username, who.user.operator) == (stack.admin_name, True)
    else:
        assert who == client.identity()
