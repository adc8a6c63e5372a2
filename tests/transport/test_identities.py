"""Who may call what, and whom a caller believes."""

import datetime

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import rsa

from sandmesh_common import certificates, pki, rpc
from sandmesh_common.certificates import Signer, chain_pem, key_pem
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service
from sandmesh_common.rpc.api_levels import API_LEVEL, with_level
from sandmesh_common.settings import load_settings
from sandmesh_common.tls_folder import Material, read_material
from tests.transport.fleet import environment
from tests.transport.wires import ask, offer, refusal

DAY = datetime.timedelta(days=1)
FOR_GATEWAY = {Service.GATEWAY: offer("Test", b"ok")}


def issue(wires, *names, under="roots/services-current.pem", key=None, lifetime=DAY, usages=None):
    """Any certificate that the holder of a CA's key could make."""
    source = wires.pki / under
    pem = b"".join(p.read_bytes() for p in (source.glob("tls.*") if source.is_dir() else [source]))
    signer = Signer(certificates.parse_key(pem), certificates.parse_chain(pem))
    key, usages = key or certificates.new_key(), usages or certificates.SERVER_AND_CLIENT
    chain = signer.leaf(key.public_key(), [*map(x509.DNSName, names)], lifetime, usages)
    return Material(key, chain, read_material(wires.pki / "gateway").roots)


def plain_client(wires, address, material, callee="tokens"):
    pair = (key_pem(material.key), chain_pem(material.chain)) if material else ()
    credentials = grpc.ssl_channel_credentials((wires.pki / "gateway/ca.crt").read_bytes(), *pair)
    options = [("grpc.ssl_target_name_override", f"{callee}.sandmesh.internal")]
    return wires.keep(grpc.aio.secure_channel(address, credentials, options))


async def test_each_caller_is_offered_only_its_own_calls(wires):
    callers = {
        Service.GATEWAY: offer("G"),
        Service.CONTROLLER: offer("C"),
        Service.LOCAL: offer("L"),
    }
    address = await wires.serve(Service.TOKENS, callers)
    for caller, own in zip([*callers, Service.NODE], "GCL-", strict=True):
        channel = wires.dial(caller, Service.TOKENS, address)
        for name in "GCL":
            expected = "" if name == own else "PERMISSION_DENIED"
            assert await refusal(ask(channel, name)) == expected, (caller, name)
            stream = channel.stream_stream(f"/{name}/Echo")()
            if name == own:
                await stream.done_writing()
            assert await refusal(stream.read()) == expected, (caller, name)
        assert await refusal(ask(channel, "Other")) == "UNSUPPORTED"


async def test_a_call_is_served_up_to_the_services_api_level_and_only_for_its_own_caller(wires):
    address = await wires.serve(Service.TOKENS, {Service.GATEWAY: rpc.at_any_level(offer("Test"))})
    for caller, level, expected in (
        (Service.GATEWAY, API_LEVEL, ""),
        (Service.GATEWAY, API_LEVEL + 1, "UNSUPPORTED"),
        (Service.NODE, API_LEVEL, "PERMISSION_DENIED"),
    ):
        channel = wires.dial(caller, Service.TOKENS, address)
        assert await refusal(ask(channel, with_level("/Test", level)[1:])) == expected


async def test_a_caller_needs_a_current_certificate_with_one_name_from_the_right_ca(wires):
    address = await wires.serve(Service.TOKENS, FOR_GATEWAY)
    gateway = "gateway.sandmesh.internal"
    cases = [
        ("", issue(wires, gateway, "gateway.sandmesh.svc")),
        ("UNAVAILABLE", None),
        ("UNAVAILABLE", issue(wires, gateway, lifetime=-DAY / 2)),
        ("UNAVAILABLE", issue(wires, gateway, under="egress-ca")),
        ("UNAVAILABLE", issue(wires, gateway, under="node-ca")),
        ("PERMISSION_DENIED", issue(wires, "*.sandmesh.internal")),
        ("PERMISSION_DENIED", issue(wires, gateway, "controller.sandmesh.internal")),
    ]
    found = [await refusal(ask(plain_client(wires, address, each))) for _, each in cases]
    assert found == [expected for expected, _ in cases]
    assert await refusal(ask(wires.keep(grpc.aio.insecure_channel(address)))) == "UNAVAILABLE"


async def test_an_open_connection_is_no_use_once_its_certificate_has_expired(wires, monkeypatch):
    address = await wires.serve(Service.TOKENS, FOR_GATEWAY)
    channel = plain_client(wires, address, issue(wires, "gateway.sandmesh.internal"))
    assert await ask(channel) == b"ok"
    later = datetime.datetime.now().timestamp() + 2 * DAY.total_seconds()
    monkeypatch.setattr("sandmesh_common.rpc.guard.time.time", lambda: later)
    assert await refusal(ask(channel)) == "UNAVAILABLE"


async def test_a_caller_refuses_a_server_that_is_another_service(wires):
    address = await wires.serve(Service.TOKENS, FOR_GATEWAY)
    assert await ask(wires.dial(Service.GATEWAY, Service.TOKENS, address)) == b"ok"
    misdirected = wires.dial(Service.GATEWAY, Service.CONTROLLER, address)
    assert await refusal(ask(misdirected)) == "UNAVAILABLE"


async def test_rsa_certificates_saved_by_other_tools_work(wires):
    key = rsa.generate_private_key(65537, 2048)
    folder = wires.folder / "other"
    pki.write_folder(
        folder, issue(wires, "tokens.sandmesh.svc", "Tokens.Sandmesh.internal", key=key)
    )
    pkcs1 = forms.Encoding.PEM, forms.PrivateFormat.TraditionalOpenSSL, forms.NoEncryption()
    (folder / "tls.key").write_bytes(key.private_bytes(*pkcs1))
    for path, encoding in zip(
        sorted(folder.iterdir()), ("utf-16", "utf-8-sig", "ascii"), strict=True
    ):
        path.write_bytes(path.read_text().replace("\n", " \r\n").encode(encoding))
    address = await wires.serve(Service.TOKENS, FOR_GATEWAY, folder)
    assert await ask(wires.dial(Service.GATEWAY, Service.TOKENS, address)) == b"ok"


async def test_a_bad_folder_stops_start_up_and_names_the_file(wires):
    name, folder = "tokens.sandmesh.internal", wires.folder / "bad"
    good = issue(wires, name)
    cases = {
        "must have the DNS name tokens.sandmesh.internal": issue(
            wires, "gateway.sandmesh.internal"
        ),
        "tls.crt expired": issue(wires, name, lifetime=-DAY / 2),
        "both server auth and client auth": issue(wires, name, usages=certificates.SERVER),
        "not issued under any certificate of ca.crt": issue(wires, name, under="egress-ca"),
        "tls.key is not the key of tls.crt": Material(
            certificates.new_key(), good.chain, good.roots
        ),
        "ca.crt: does not hold whole certificates": Material(good.key, good.chain, []),
    }
    for message, material in {"tls.crt cannot be read": None, **cases}.items():
        if material:
            pki.write_folder(folder, material)
        with pytest.raises(StartupError, match=f"^SANDMESH_TLS_FOLDER: .*{message}"):
            await wires.serve(Service.TOKENS, FOR_GATEWAY, folder)


async def test_a_busy_port_or_a_missing_address_stops_start_up(wires):
    address = await wires.serve(Service.TOKENS, FOR_GATEWAY)
    with pytest.raises(StartupError, match=r"^SANDMESH_RPC_LISTEN"):
        await wires.serve(Service.TOKENS, FOR_GATEWAY, rpc_listen=address)
    with pytest.raises(StartupError, match=r"^SANDMESH_TOKENS_ADDRESS"):
        rpc.Dialer(wires.settings("gateway"), Service.GATEWAY).service(Service.TOKENS)


def test_addresses_are_read_as_people_write_them():
    given = environment(tls_folder="/tls", tokens_address=" Tokens.svc ,fd00::1,[::1]:9, a:1,a:1,")
    expected = ("tokens.svc:7072", "[fd00::1]:7072", "[::1]:9", "a:1")
    assert load_settings(given, file=False).tokens_address == expected


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokens_address", "unix:/run/x"),
        ("controller_address", "a:70000"),
        ("rpc_advertise", "a b"),
        ("rpc_listen", "everywhere"),
        ("run_folder", "/" + "x" * 80),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(StartupError, match=f"^SANDMESH_{name.upper()}: "):
        load_settings(environment(tls_folder="/tls", **{name: value}), file=False)


def test_there_is_no_fleet_without_tls():
    with pytest.raises(StartupError, match="SANDMESH_TOKENS_ADDRESS needs SANDMESH_TLS_FOLDER"):
        load_settings(environment(tokens_address="tokens"), file=False)
