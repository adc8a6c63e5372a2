"""What E2B's requests mean, with no server."""

import gzip
import ipaddress
import json
from urllib.parse import quote, unquote, urlencode

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from sandmesh.policy import compile_policy
from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import MAX_LIFETIME_SECONDS, check_labels
from sandmesh_gateway.e2b import limits, metadata, network, processes, transfers, uploads
from sandmesh_gateway.e2b.bodies import parse
from sandmesh_gateway.e2b.sandboxes import NewSandbox, spec_of

ALL = "0.0.0.0/0"
# Never dialled. Only a range that counts as public can be cut out of a deny.
PUBLIC = ipaddress.ip_network("11.0.0.0/28")
ranges = st.lists(
    st.sampled_from([str(part) for bits in range(5) for part in PUBLIC.subnets(bits)]), max_size=4
)


def spec(**fields):
    body = json.dumps({"templateID": "base", **fields}).encode()
    return spec_of(parse(NewSandbox, body), may_write_policy=True)


async def in_chunks(data: bytes, size: int):
    for start in range(0, len(data), size):
        yield data[start : start + size]


async def read_form(body: bytes, size: int = 1000):
    form, files = uploads.Form("multipart/form-data; boundary=b", in_chunks(body, size)), []
    while (name := await form.next_name()) is not None:
        files.append((name, b"".join([chunk async for chunk in form.content()])))
    return files


def part(name: bytes, content: bytes) -> bytes:
    head = b'--b\r\ncontent-disposition: form-data; name="file"; filename="%s"\r\nx: y\r\n\r\n'
    return head % name + content + b"\r\n"


@given(st.dictionaries(st.text() | st.just("job"), st.text() | st.just("x" * 300), max_size=4))
def test_metadata_is_looked_for_where_it_was_put(given_metadata):
    sandbox = spec(metadata=given_metadata)
    assert metadata.of_sandbox(sandbox) == given_metadata
    check_labels(sandbox.labels, "labels")
    query = urlencode({quote(key): quote(value) for key, value in given_metadata.items()})
    found = metadata.native_filters(metadata.parse_filter(query))
    for name, kept in (("label", sandbox.labels), ("annotation", sandbox.annotations)):
        pairs = (text.partition("=") for text in found[name])
        assert {unquote(key): value for key, _, value in pairs} == dict(kept)


@given(allowed=ranges, denied=ranges)
def test_an_allowed_range_wins_over_a_denied_one(allowed, denied):
    def has(entries, address):
        return any(address in ipaddress.ip_network(entry) for entry in entries)

    assume(denied or not allowed)
    policy = spec(network={"allowOut": allowed, "denyOut": denied}).network_policy
    compile_policy(policy)
    assert policy.allow_public
    for address in PUBLIC:
        assert has(policy.deny, address) == (has(denied, address) and not has(allowed, address))


@pytest.mark.parametrize(
    "closed", [{"allow_internet_access": False}, {"denyOut": ["11.0.0.1", ALL]}]
)
def test_with_everything_denied_only_the_allowed_is_open(closed):
    allowed = ["*.allowed.test", "203.0.113.22:5432"]
    network = {"allowOut": allowed, "denyOut": closed.get("denyOut")}
    policy = spec(
        network=network, allow_internet_access=closed.get("allow_internet_access")
    ).network_policy
    assert (policy.allow_public, policy.allow, policy.deny) == (False, allowed, [])


@pytest.mark.parametrize("denied", [ALL, "10.0.0.0/8"])
def test_an_allowed_address_is_open_on_every_port_and_reads_back_as_given(denied):
    policy = spec(network={"allowOut": ["10.0.0.1"], "denyOut": [denied]}).network_policy
    assert policy.allow == ["10.0.0.1/32:*", "10.0.0.1/32:* udp"]
    policy.effective_rules.extend(compile_policy(policy).effective_rules())
    assert network.view_of(policy)["allowOut"] == ["10.0.0.1"]


def test_a_timeout_that_means_for_ever_is_the_longest_there_is():
    assert spec(timeout=2**53).lifecycle.run_timeout.seconds == MAX_LIFETIME_SECONDS


@pytest.mark.parametrize(
    ("fields", "saying"),
    [
        ({"network": {"allowOut": ["allowed.test"]}}, "denyOut must have"),
        ({"network": {"allowOut": ["11.0.0.1"]}}, "denyOut must have"),
        ({"network": {"allowOut": ["2001:db8::1"], "denyOut": [ALL]}}, "not support IPv6"),
        ({"network": {"denyOut": ["blocked.test"]}}, "addresses and ranges"),
        ({"network": {"denyout": [ALL]}}, "'network.denyout'"),
        ({"network": {"egressProxy": {"address": "a:1", "password": "hunter2"}}}, "egressProxy"),
        ({"network": {"dnsServers": ["203.0.113.53"]}}, "dnsServers"),
        ({"allowInternetAccess": False}, "'allowInternetAccess'"),
        ({"autoPauseMemory": False}, "needs autoPause"),
        ({"volumeMounts": [{"name": "a", "path": "/a"}]}, "does not support E2B's volumes"),
        ({"mcp": {"a": {}}}, "does not support E2B's MCP gateway"),
        ({"pausedRetentionSeconds": 0}, "pausedRetentionSeconds"),
        ({"iam": {"tokens": {"a": {}}}}, "iam"),
        ({"envVars": {"A": ["hunter2"]}}, "'envVars.A'"),
        ({"metadata": {"a": "\ud800"}}, "the body"),
        ({"timeout": 0}, "'timeout'"),
        ({"memoryMB": 2**40}, "'memoryMB'"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(fields, saying):
    with pytest.raises(ServiceError, match=saying) as caught:
        spec(**fields)
    assert "hunter2" not in caught.value.message


@pytest.mark.parametrize("value", [0, "", [], '\\",'])
def test_a_body_of_endless_values_is_refused_before_it_is_parsed(value):
    with pytest.raises(ServiceError, match=f"more than {limits.MAX_BODY_VALUES} values"):
        spec(mcp=[value] * 3 * limits.MAX_BODY_VALUES)


def test_text_that_looks_like_many_values_is_one():
    text = '{"a": [1, "\\"]},\n' * limits.MAX_BODY_VALUES
    assert spec(envVars={"A": text}).env["A"] == text


def test_a_body_in_another_encoding_is_refused():
    with pytest.raises(ServiceError, match="not valid UTF-8"):
        parse(NewSandbox, "{}".encode("utf-16"))


def test_a_body_may_have_a_byte_order_mark():
    assert parse(NewSandbox, b'\xef\xbb\xbf{"templateID": "a"}\r\n').template == "a"


@pytest.mark.parametrize("size", [1, 7, 1000])
async def test_a_form_reads_the_same_however_it_is_cut(size):
    tricky = b"\r\n--a\r\n-" + bytes(range(256))
    body = part("/é/%22a%22 5%".encode(), tricky) + part(b"empty", b"") + b"--b--\r\n"
    assert await read_form(body, size) == [('/é/"a" 5%', tricky), ("empty", b"")]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"junk",
        part(b"a", b"no last boundary"),
        part(b"\xff", b"") + b"--b--",
        part(b"a" * limits.MAX_PART_HEADER_BYTES, b"") + b"--b--",
        part(b"a", b"").replace(b'"file"', b'"other"') * (limits.MAX_OTHER_FIELDS + 1) + b"--b--",
    ],
    ids=lambda body: repr(body[-24:]),
)
async def test_a_broken_form_is_refused(body):
    with pytest.raises(ServiceError, match="the upload"):
        await read_form(body)


@pytest.mark.parametrize("size", [5, 1 << 20])
async def test_gzip_is_unpacked_in_bounded_pieces(size):
    data = bytes(4 * limits.CHUNK_BYTES)
    packed = gzip.compress(data) + gzip.compress(b"second member")
    chunks = [chunk async for chunk in uploads.gunzip(in_chunks(packed, size))]
    assert b"".join(chunks) == data + b"second member"
    assert max(map(len, chunks)) <= limits.CHUNK_BYTES


def test_a_signature_for_reading_cannot_be_split_into_one_for_writing():
    def signed(operation, **query):
        return transfers.signature_of(
            transfers.Target(signature="v1_" + "A" * 43, **query), operation
        )

    assert signed("read", path="/a:write:root").before == b"/a:write:root:read::"
    with pytest.raises(ServiceError):
        signed("write", path="/a", username="root:read:")


@pytest.mark.parametrize(
    ("outcome", "code", "error"),
    [
        (Outcome(kind="KIND_EXITED", exit_code=0), 0, None),
        (Outcome(kind="KIND_SIGNALED", signal=15), -1, "signal: terminated"),
        (Outcome(kind="KIND_SIGNALED", signal=1000), -1, "signal: 1000"),
        (Outcome(kind="KIND_OUT_OF_MEMORY"), -1, "signal: killed (out of memory)"),
    ],
)
def test_only_a_command_that_exited_can_have_succeeded(outcome, code, error):
    ending = processes.end_event(outcome)
    assert (ending["exitCode"], ending.get("error")) == (code, error)


def test_a_lost_command_is_an_error_and_has_no_exit_code():
    with pytest.raises(ServiceError) as caught:
        processes.end_event(Outcome(kind="KIND_LOST", message="the VM ended"))
    assert caught.value.reason is Reason.UNAVAILABLE
