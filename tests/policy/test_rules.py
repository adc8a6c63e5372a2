import codecs

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh.policy import (
    RuleError,
    canonical_rule,
    check_attachment,
    check_secret,
    compile_policy,
    limits,
    parse_rule,
    read_policy_file,
)
from sandmesh.policy.paths import parse_path_prefix
from sandmesh.v1.network_pb2 import Guarantee, NetworkPolicy, NetworkRule, SecretAttachment
from sandmesh.v1.secrets_pb2 import Secret
from tests.policy.strategies import compiled, compiles, policies


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("  Example.com. ", "example.com"),
        ("\ufeffexample.com\r\n", "example.com"),
        ("example.com:443,80", "example.com"),
        ("https://Example.com/", "example.com:443"),
        ("http://example.com", "example.com:80"),
        ("https://example.com:8443", "example.com:8443 http"),
        ("github.com/org/repo.git/", "github.com/org/repo.git"),
        ("get, post example.com/a//%62", "GET,POST example.com/a/b"),
        ("example.com/é", "example.com/%C3%A9"),
        ("npm.example/@scope", "npm.example/@scope"),
        ("example.com PASSTHROUGH", "example.com:443 passthrough"),
        ("example.com:5432,443", "example.com:443,5432"),
        ("example.com:7002,7000-7001", "example.com:7000-7002"),
        ("example.com:123/udp", "example.com:123 udp"),
        ("http://example.com:123/udp", "example.com:123/udp/"),
        ("203.0.113.0/24:22", "203.0.113.0/24:22"),
        ("203.0.113.7/32:22", "203.0.113.7:22"),
    ],
)
def test_a_rule_has_one_spelling(text, canonical):
    assert canonical_rule(text) == canonical
    assert parse_rule(canonical) == parse_rule(text)


def test_denying_an_https_url_denies_its_plain_http_too():
    assert canonical_rule("https://example.com/", deny=True) == "example.com"
    assert canonical_rule("http://example.com/", deny=True) == "example.com:80"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "empty"),
        ("*", "allow_public"),
        ("*example.com", "whole first label"),
        (".example.com", "write *.example.com"),
        ("exa mple.com", "unexpected 'mple.com'"),
        ("a.com,b.com", "one destination"),
        ("a.com\nb.com", "one line"),
        ("deny a.com", "leave out 'deny'"),
        ("a.com:0", "not a port"),
        ("a.com:", "not a port"),
        ("a.com:1-65535", "at most 128 ports"),
        ("a.com:8000-8040 http", "at most 32 ports through the proxy"),
        ("a.com/x?y=1", "query"),
        ("a.com/x/*", "leave out the *"),
        ("a.com/x/../y", "cannot hold .."),
        ("https://user@a.com", "attach a secret"),
        ("ssh://a.com", "state the port"),
        ("a.com:443 direct", "never opens port 80 or 443"),
        ("a.com:443 udp", "never opens port 80 or 443"),
        ("a.com:80 passthrough", "is for TLS"),
        ("a.com/x passthrough", "cannot be seen"),
        ("203.0.113.0/24", "state the ports"),
        ("a.com:*", "only allows an address or a range"),
        ("203.0.113.7:*,22", "not a port"),
        ("203.0.113.7/24:22", "write 203.0.113.0/24"),
        ("203.0.113.7:80/x", "need a name"),
        ("0x7f.1:22", "cannot end in a number"),
        ("[2001:db8::1]:22", "IPv6"),
    ],
)
def test_a_bad_rule_is_refused_with_its_position_and_cause(text, cause):
    with pytest.raises(RuleError) as refusal:
        compiled(allow=["ok.example", text])
    assert refusal.value.field == "allow[1]"
    assert str(refusal.value).startswith("allow[1] '")
    assert cause in str(refusal.value)


@pytest.mark.parametrize("word", ["ALL", "ANY", "HTTPS", "TCP", "BLOCK", "GET,PSOT"])
def test_a_word_that_is_no_method_cannot_make_a_deny_that_denies_nothing(word):
    full = NetworkRule(action="ACTION_DENY", host="a.com", methods=word.split(","))
    for fields in ({"deny": [f"{word} a.com"]}, {"rules": [full]}):
        with pytest.raises(RuleError, match="is not an HTTP method"):
            compiled(**fields)
    assert canonical_rule("propfind,get a.com", deny=True) == "GET,PROPFIND a.com"


@pytest.mark.parametrize(
    "rule",
    [
        NetworkRule(),
        NetworkRule(host="a.com:22"),
        NetworkRule(host="a.com", ports=[-1]),
        NetworkRule(host="a.com", methods=["GET POST"]),
        NetworkRule(host="a.com", path_prefix="v1"),
        NetworkRule(host="a.com", action=7),
        NetworkRule(host="a.com", action="ACTION_DENY", mode="MODE_PASSTHROUGH"),
        NetworkRule(cidr="a.com", ports=[22]),
        NetworkRule(cidr="203.0.113.7", ports=[22], every_port=True),
    ],
)
def test_a_bad_full_rule_is_refused(rule):
    with pytest.raises(RuleError, match=r"^rules\[0\]"):
        compiled(rules=[rule])


@pytest.mark.parametrize(
    ("allow", "deny"),
    [
        (["203.0.113.0/24:443"], ["blocked.example"]),
        (["203.0.113.0/24:5432"], ["db.example:5432"]),
        (["203.0.113.0/24:*"], ["db.example:5432"]),
        (["203.0.113.0/24:3000"], ["a.example/admin"]),
        (["*.example passthrough"], ["POST a.example"]),
        (["a.example:3000"], ["*.example/admin"]),
        (["a.example", "a.example passthrough"], []),
        (["a.example:8443/v1", "b.example:8443"], []),
    ],
)
def test_a_grant_that_would_bypass_another_rule_is_refused(allow, deny):
    with pytest.raises(RuleError) as refusal:
        compiled(allow=allow, deny=deny)
    assert refusal.value.field == f"allow[{len(allow) - 1}]"


def test_too_many_rules_are_refused():
    rules = [f"h{n}.example" for n in range(limits.MAX_RULES)]
    assert len(compiled(allow=rules).rules) == limits.MAX_RULES
    with pytest.raises(RuleError, match=r"deny\[0\].*at most 1000 rules"):
        compiled(allow=rules, deny=["one.more"])


def test_each_effective_rule_states_its_guarantee():
    policy = compiled(
        allow=["a.com:443,22", "b.com passthrough", "203.0.113.0/24:22"], deny=["c.com"]
    )
    assert [(rule.text, rule.guarantee) for rule in policy.effective_rules()] == [
        ("a.com:443", Guarantee.GUARANTEE_EVERY_REQUEST),
        ("a.com:22", Guarantee.GUARANTEE_ADDRESS_AND_PORT),
        ("b.com:443 passthrough", Guarantee.GUARANTEE_TLS_NAME),
        ("203.0.113.0/24:22", Guarantee.GUARANTEE_ADDRESS_AND_PORT),
        ("c.com", Guarantee.GUARANTEE_EVERY_REQUEST),
    ]


@given(policies.filter(compiles))
def test_full_and_short_forms_say_the_same(policy):
    original = compile_policy(policy)
    assert compiled(rules=original.effective_rules()).rules == original.rules
    for rule in original.rules:
        assert parse_rule(rule.text, deny=rule.deny) == (rule,)


fragments = st.sampled_from([*"a.*:/,-% \n\x1b@[é", "443", "1.2.3.4", "https://", "GET ", " udp"])


@given(st.text() | st.lists(fragments, max_size=7).map("".join), st.booleans())
def test_any_text_is_a_rule_or_a_printable_error(text, deny):
    try:
        canonical = canonical_rule(text, deny=deny)
    except RuleError as error:
        message = str(error)
    else:
        assert parse_rule(canonical, deny=deny) == parse_rule(text, deny=deny)
        message = canonical
    assert message.isprintable()


LINES = "# packages\nindex.example  # café\n\nAllow bücher.de\ndeny evil.com\nallow_public\n"
JSON = '{"allow": ["index.example", "bücher.de"],\n"deny": ["evil.com"],\n"allowPublic": true}\n'


@pytest.mark.parametrize("text", [LINES, JSON], ids=["lines", "json"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_file_reads_alike_however_it_was_saved(text, newline, encoding):
    assert read_policy_file(text.replace("\n", newline).encode(encoding)) == NetworkPolicy(
        allow=["index.example", "bücher.de"], deny=["evil.com"], allow_public=True
    )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (codecs.BOM_UTF8 + b"# x\r\na.com\r\nb..com\r\n", "line 3 'b..com'"),
        (b"deny a.com\n\n203.0.113.0/24:443", "line 3 .* bypass line 1 'a.com'"),
        (b"deny:\n  a.com\n", "line 1 .*same line"),
        (b"caf\xe9.com", "line 1 is not UTF-8"),
        (b"a.com\r# caf\xe9", "line 2 is not UTF-8"),
        ("\u010a.com\nb.com".encode("utf-16")[:-1], "line 2 is not UTF-16"),
        (b"a.com\0", "NUL bytes"),
        (b'{\n"allow": [a]}', "line 2: not valid JSON"),
        (b'{"denny": ["a.com"]}', "denny"),
        (b'{"deny": ["a.com"], "deny": []}', "twice"),
        (b'{"allow": "a.com"}', "not a network policy"),
        (b'{"allow": ["*"]}', r"allow\[0\]"),
    ],
)
def test_an_error_in_a_file_says_where(data, message):
    with pytest.raises(RuleError, match=message):
        read_policy_file(data)


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"value": " \n"}, "value"),
        ({"value": "hunter2\r\nHost: evil"}, "value"),
        ({"value": "hunter2" * 2000}, "value"),
        ({"hosts": []}, "hosts"),
        ({"hosts": ["a.com", "http://a.com"]}, "hosts[1]"),
        ({"hosts": ["a.com:80"]}, "hosts[0]"),
        ({"hosts": ["a.com/path"]}, "hosts[0]"),
        ({"hosts": ["*.com"]}, "hosts[0]"),
        ({"hosts": ["203.0.113.7"]}, "hosts[0]"),
        ({"header": "Host"}, "header"),
        ({"header": "X_Forwarded_Host"}, "header"),
        ({"header": "X-Key: 1"}, "header"),
        ({"username": "me"}, "username"),
        ({"username": "a:b", "format": "SECRET_FORMAT_BASIC"}, "username"),
    ],
)
def test_a_bad_secret_is_refused_without_showing_its_value(change, field):
    good = {"value": "hunter2\n", "hosts": ["https://A.com/", "*.b.com:8443"]}
    check_secret(Secret(**good))
    with pytest.raises(RuleError) as refusal:
        check_secret(Secret(**good | change))
    assert refusal.value.field == field
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    "change",
    [{"secret": ""}, {"placeholder_env": "A=B"}, {"methods": ["trace"]}, {"path_prefix": "/.."}],
)
def test_a_bad_attachment_is_refused(change):
    good = {"secret": "token", "placeholder_env": "TOKEN", "path_prefix": "/v1"}
    check_attachment(SecretAttachment(**good))
    with pytest.raises(RuleError) as refusal:
        check_attachment(SecretAttachment(**good | change))
    assert [refusal.value.field] == list(change)


@given(st.text("/.a-_~%2e; ", max_size=12))
def test_a_path_means_the_same_with_and_without_a_final_slash(text):
    def parsed(path):
        try:
            return parse_path_prefix(path)
        except RuleError:
            return None

    assert parsed(f"/{text}") == parsed(f"/{text}/")
