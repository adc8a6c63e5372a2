import base64

import pytest

from sandmesh.v1.network_pb2 import SecretAttachment
from sandmesh_common.internal.v1.egress_pb2 import Credential

VALUE = "sk-live-4f9a2c"


def credential(*hosts: str, value=VALUE, methods=(), path_prefix="", **fields) -> Credential:
    attachment = SecretAttachment(secret="key", methods=methods, path_prefix=path_prefix)
    return Credential(attachment=attachment, hosts=hosts, value=value, **fields)


def authorizations(internet) -> list[str | None]:
    return [seen.headers.get("authorization") for seen in internet.seen(kind="http")]


def test_the_upstream_sees_the_path_that_was_judged(visit, internet):
    link = visit("GET api.test/v1", deny=["api.test/v1/admin"]).http1("api.test")
    for path, reason in {
        "/v2": "path_not_allowed",
        "/v10": "path_not_allowed",
        "/v1/../v2": "path_not_allowed",
        "/v1/%2e%2E/v2": "path_not_allowed",
        "/v2?/v1": "path_not_allowed",
        "/v1/..%2fv2": "ambiguous_path",
        "/v1/..;/v2": "ambiguous_path",
        "/v1/;%2Fx/admin": "ambiguous_path",
        "/v1//admin": "denied_by_rule",
        "/v1/%61dmin": "denied_by_rule",
        "/v1/x/../Admin/": "denied_by_rule",
    }.items():
        assert link.ask(path).refusal == (403, reason), path
    assert link.ask("/v1", method="POST").refusal == (403, "method_not_allowed")
    assert link.ask("//v2/../v1/./a%2fb?q=../%2e//").status == 200
    assert [seen.path for seen in internet.seen(kind="http")] == ["/v1/a%2Fb?q=../%2e//"]


def test_a_path_that_no_rule_reads_is_forwarded_untouched(visit, internet):
    path = "//bucket/./a%2fb/../%7Ec?x=%2e"
    assert visit("api.test").http1("api.test").ask(path).status == 200
    assert internet.seen(kind="http")[0].path == path


@pytest.mark.parametrize(
    ("fields", "header", "expected"),
    [
        ({}, "authorization", f"Bearer {VALUE}"),
        ({"format": "SECRET_FORMAT_RAW", "header": "X-Api-Key"}, "x-api-key", VALUE),
        (
            {"format": "SECRET_FORMAT_BASIC", "username": "me"},
            "authorization",
            "Basic " + base64.b64encode(f"me:{VALUE}".encode()).decode(),
        ),
    ],
)
def test_a_secret_replaces_the_guests_header_and_never_comes_back(
    visit, internet, fields, header, expected
):
    guest = visit("api.test", credentials=[credential("api.test", **fields)])
    own = [f"{header}: mine", f"{header.replace('-', '_').upper()}: too", "X-Other: kept"]
    reply = guest.http1("api.test").ask("/reflect", *own, f"Connection: {header}")
    (seen,) = internet.seen(kind="http")
    assert seen.headers == {"host": "api.test", "x-other": "kept", header: expected}
    assert reply.headers["x-saw-x-other"] == "kept"
    assert f"x-saw-{header}" not in reply.headers
    kept = guest.node.export(guest.guest) + str(guest.node.log(guest.guest)).encode()
    assert VALUE.encode() not in kept


@pytest.mark.parametrize(
    ("inline", "form", "echoed"),
    [(True, "RAW", True), (True, "BEARER", False), (False, "RAW", False)],
)
def test_only_a_raw_inline_value_is_taken_for_no_credential(visit, inline, form, echoed):
    plain = {"X-Debug": "zq1", "Accept": "text/odd"}
    added = [
        credential(
            "api.test", header=name, value=value, format=f"SECRET_FORMAT_{form}", inline=inline
        )
        for name, value in plain.items()
    ]
    reply = visit("api.test", credentials=added).http1("api.test").ask("/reflect")
    seen = [reply.headers.get(f"x-saw-{name.lower()}") for name in plain]
    assert seen == [value if echoed else None for value in plain.values()]


def test_a_secret_goes_only_to_its_host_and_only_over_verified_tls(visit, internet):
    guest = visit(
        "*.test:80,443,8443 http", credentials=[credential("api.test", "uncertified.test")]
    )
    link = guest.http1("api.test")
    assert link.ask("/redirect?https://allowed.test/").headers["location"]
    assert guest.http1("allowed.test").ask().status == 200
    assert guest.http1("api.test", 80).ask().status == 200
    assert guest.http1("api.test", 8443).ask().status == 200
    assert link.ask(method="TRACE").status == 200
    assert guest.http1("allowed.test").ask(host="api.test").status == 403
    assert guest.http1("uncertified.test").ask().status == 503
    assert visit("api.test").http1("api.test").ask().status == 200
    assert authorizations(internet) == [f"Bearer {VALUE}", None, None, None, None, None]


def test_a_secret_allows_nothing_by_itself(visit, internet):
    guest = visit("allowed.test", credentials=[credential("api.test")])
    assert guest.http1("api.test").ask().status == 403
    assert not internet.seen()


def test_an_attachment_narrows_a_secret_to_methods_and_a_path(visit, internet):
    secret = credential("api.test", methods=["get"], path_prefix="/mine")
    link = visit("api.test", credentials=[secret]).http1("api.test")
    for path in ("/other/../mine/x", "/mine/../other", "/mine/..%2fother", "/mine2"):
        link.ask(path)
    link.ask("/mine/x", method="POST")
    assert authorizations(internet) == [f"Bearer {VALUE}", None, None, None, None]
    assert internet.seen(kind="http")[0].path == "/mine/x"


def test_a_rotation_applies_to_the_next_request_and_detaching_cuts_the_connection(visit, internet):
    guest = visit("api.test", credentials=[credential("api.test")])
    link = guest.http1("api.test")
    link.ask()
    guest.set_policy("api.test", credentials=[credential("api.test", value="rotated")])
    link.ask()
    guest.set_policy("api.test")
    with pytest.raises(OSError, match=r"reset|Broken|EOF|closed"):
        link.ask()
    guest.http1("api.test").ask()
    assert authorizations(internet) == [f"Bearer {VALUE}", "Bearer rotated", None]
