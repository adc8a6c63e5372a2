"""What E2B's header rules become, with no server. `tests/proxy` shows them at work."""

import json

import pytest

from sandmesh.v1.network_pb2 import SECRET_FORMAT_BEARER, SECRET_FORMAT_RAW, SecretAttachment
from sandmesh_common.errors import ServiceError
from sandmesh_gateway.e2b import header_rules
from sandmesh_gateway.e2b.bodies import parse
from sandmesh_gateway.e2b.network import NetworkUpdate


def attachments(by_host, current=()):
    rules = {host: [{"transform": {"headers": headers}}] for host, headers in by_host.items()}
    update = parse(NetworkUpdate, json.dumps({"rules": rules}).encode())
    return header_rules.attachments_of(update.rules, current)


def test_each_header_is_a_secret_and_the_most_specific_host_is_last():
    found = attachments(
        {"API.a.test": {"X-Key": "Bearer one"}, "*.a.test": {"x-key": "two"}, "b.test": {}}
    )
    assert [(*e.inline.hosts, e.inline.format, e.inline.value) for e in found] == [
        ("*.a.test", SECRET_FORMAT_RAW, "two"),
        ("api.a.test", SECRET_FORMAT_BEARER, "one"),
    ]


def test_an_update_keeps_native_secrets_and_the_values_that_it_sends_back_hidden():
    native = SecretAttachment(secret="github")
    current = [native, *attachments({"a.test": {"A": "hunter2"}, "b.test": {"B": "hunter2"}})]
    assert "hunter2" not in str(header_rules.view_of(current))
    assert attachments({"a.test": {"a": header_rules.HIDDEN}}, current) == current[:2]
    assert attachments({}, current) == [native]


@pytest.mark.parametrize(
    ("by_host", "saying"),
    [
        ({"a.test": {"A": "hunter2\r\nB: c"}}, "one line of printable ASCII"),
        ({"a.test": {"A": ["hunter2"]}}, "headers.A"),
        ({"a.test": {"": "hunter2"}}, "not a header's name"),
        ({"a.test": {"Host": "hunter2"}}, "routes or frames"),
        ({"a.test": {"A": "hunter2 ${e2b.secrets.key}"}}, "does not support E2B's secrets"),
        ({"a.test": {"A": header_rules.HIDDEN}}, "no value to keep"),
        ({"*.test": {"A": "hunter2"}}, "top-level domain"),
        ({"*.a.test": {"A": "hunter2"}, "open.a.test": {}}, "does not support keeping"),
        ({"a.test": {f"A{n}": "hunter2" for n in range(33)}}, "at most 32"),
    ],
)
def test_a_rule_that_cannot_be_honoured_is_refused_without_its_value(by_host, saying):
    with pytest.raises(ServiceError, match=saying) as caught:
        attachments(by_host)
    assert "hunter2" not in caught.value.message
