"""Login tickets, which hand a login or an API key to the console."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.gateway.deployment import claims_of


def ticket_of(api, token, **fields):
    return api.post("/v1/loginTickets", token, fields)["ticket"]


def redeem(api, ticket, **fields):
    return api.post("/v1/tokens:loginWithTicket", body={"ticket": ticket, **fields})


def authority(token):
    return {name: value for name, value in claims_of(token).items() if name != "iat"}


def test_a_ticket_gives_its_makers_authority_and_expiry_and_no_more(deployment, api, tenant):
    limited = tenant.add_key(["SCOPE_READ", "SCOPE_EXEC"], sandboxLabels={"team": "a"})[1]
    narrowed = deployment.resign(limited, scopes=["SCOPE_READ"])
    nearly_over = deployment.resign(tenant.admin, exp=int(time.time()) + 100)
    for maker in (tenant.add_user("vi", "ROLE_VIEWER"), limited, narrowed, nearly_over):
        token = redeem(api, ticket_of(api, maker))["accessToken"]

        assert authority(token) == authority(maker)
        assert api.get("/v1/identity", token).body == api.get("/v1/identity", maker).body


def test_only_the_keys_own_holder_can_make_the_token_last_as_a_login_does(api, tenant):
    (key, token), (other, _) = tenant.add_key(), tenant.add_key()
    brief, brief_token = tenant.add_key(ttl="600s")

    def lifetime(key, token):
        claims = claims_of(redeem(api, ticket_of(api, token, apiKey=key["secret"]))["accessToken"])
        return claims["exp"] - claims["iat"]

    assert 11 * 3600 < lifetime(key, token) <= 12 * 3600
    assert lifetime(brief, brief_token) <= 600
    for maker in (token, tenant.admin):
        refused = api.post("/v1/loginTickets", maker, {"apiKey": other["secret"]})
        assert (refused.reason, refused.field) == ("INVALID_FIELD", "api_key")


def test_of_many_who_bring_one_ticket_at_once_one_gets_in(api, tenant):
    ticket = ticket_of(api, tenant.admin)
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda n: redeem(api, ticket, requestId=f"r{n}"), range(8)))

    assert sorted(answer.reason for answer in answers) == ["OK"] + ["UNAUTHENTICATED"] * 7
    winner = next(n for n, answer in enumerate(answers) if answer.reason == "OK")
    assert redeem(api, ticket, requestId=f"r{winner}").body == answers[winner].body
    assert "`sandmesh console`" in redeem(api, ticket).body["message"]


def test_a_ticket_expires_and_is_not_stored_readably(deployment, api, tenant):
    ticket = ticket_of(api, tenant.admin)
    ours = f"project_id = '{tenant.id}' AND forget_time <= {time.time() + 600}"
    [row] = deployment.sql(f"SELECT id, sealed_response FROM requests WHERE {ours}")
    assert not any(text.encode() in b"".join(row) for text in (ticket, tenant.id))

    deployment.sql(f"UPDATE requests SET forget_time = forget_time - 600 WHERE {ours}")

    assert redeem(api, ticket).reason == "UNAUTHENTICATED"
    assert redeem(api, "").reason == "INVALID_FIELD"


def test_tickets_and_their_tokens_end_with_the_login_or_key(api, tenant):
    key, service = tenant.add_key()
    member = tenant.add_user("mo", "ROLE_MEMBER")
    unused = [ticket_of(api, maker) for maker in (service, member)]
    tokens = [redeem(api, ticket_of(api, maker))["accessToken"] for maker in (service, member)]

    tenant.revoke(key)
    assert api.post("/v1/tokens:logout", member).reason == "OK"

    assert [redeem(api, ticket).status for ticket in unused] == [401, 401]
    assert [api.get("/v1/identity", token).reason for token in tokens] == ["TOKEN_REVOKED"] * 2


def test_a_ticket_outlasts_a_rotation_unless_that_revokes_the_old_key(deployment, api, tenant):
    before, leaked = (ticket_of(api, tenant.admin) for _ in range(2))
    rotate = "/v1/signingKeys:rotate"

    assert api.post(rotate, deployment.operator).reason == "OK"
    assert redeem(api, before).reason == "OK"
    assert api.post(rotate, deployment.operator, {"revokePrevious": True}).reason == "OK"
    deployment.operator = deployment.login_operator()

    assert redeem(api, leaked).reason == "UNAUTHENTICATED"
