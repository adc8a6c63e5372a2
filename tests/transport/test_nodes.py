"""Enrolment, and what a node can and cannot do with it, against the real controller."""

import asyncio
import base64
import contextlib
import copy
import datetime
import shutil

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from cryptography.x509 import verification
from prometheus_client import REGISTRY

from sandmesh_common import certificates, pki, rpc
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.internal.v1 import controller_pb2, controller_pb2_grpc, enrolment_pb2_grpc
from sandmesh_common.internal.v1.enrolment_pb2 import DelegateRequest, EnrolRequest
from sandmesh_common.pki import Root, Step
from sandmesh_common.rpc import Service
from sandmesh_common.tls_folder import read_material
from sandmesh_controller.api.enrolment import EnrolmentApi
from sandmesh_controller.service import run_controller
from sandmesh_worker import enrolment
from sandmesh_worker.storage.records import WorkerRecord
from tests.controller.world import World
from tests.transport.fleet import new_host
from tests.transport.node import FakeNode
from tests.transport.wires import ask, eventually, refusal


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(enrolment, "LOOK_SECONDS", 0.02)


def controller_settings(wires, **more):
    folders = {"node_ca_folder": wires.pki / "node-ca", "egress_ca_folder": wires.pki / "egress-ca"}
    return wires.settings("controller", tokens_address=new_host(), **folders | more)


def new_node(wires, controller) -> FakeNode:
    return FakeNode(wires.settings("node", controller_address=controller.rpc_listen))


@contextlib.asynccontextmanager
async def two_nodes(wires, **more):
    controller = controller_settings(wires, **more)
    async with (
        run_controller(controller),
        new_node(wires, controller).running() as one,
        new_node(wires, controller).running() as other,
    ):
        yield controller, one, other


async def is_under_the_new_ca(wires, node: FakeNode) -> bool:
    return node.identity.current.chain[1] == read_material(wires.pki / "node-ca").chain[0]


def guest_accepts(roots_pem: bytes, node: FakeNode) -> bool:
    leaf, *between = certificates.parse_chain(node.issuer.issue("site.test").certificate_pem)
    policy = verification.PolicyBuilder().store(
        verification.Store(certificates.parse_chain(roots_pem))
    )
    try:
        policy.build_server_verifier(x509.DNSName("site.test")).verify(leaf, between)
    except verification.VerificationError:
        return False
    return True


async def test_a_node_can_speak_only_for_itself(wires):
    async with two_nodes(wires) as (controller, one, other):
        assert one.id != other.id
        assert await refusal(one.report()) == ""
        as_other = dict.fromkeys(("control_address", "data_address"), other.address)
        assert await refusal(one.report(worker_id=other.id, **as_other)) == "PERMISSION_DENIED"
        for field in as_other:
            for address in (other.address, "unix:/run/any.sock"):
                assert await refusal(one.report(**{field: address})) == "INVALID_FIELD"
        request = certificates.signing_request(certificates.new_key())
        delegate = enrolment_pb2_grpc.DelegationServiceStub(one.channel).Delegate
        for_other = DelegateRequest(worker_id=other.id, signing_request=request)
        assert await refusal(delegate(for_other)) == "PERMISSION_DENIED"
        route = controller_pb2_grpc.RouteServiceStub(one.channel).RouteSandbox
        assert await refusal(route(controller_pb2.RouteSandboxRequest())) == "PERMISSION_DENIED"
        neighbour = rpc.Dialer(one.settings, Service.WORKER, one.identity).worker(other.address)
        assert await refusal(ask(wires.keep(neighbour))) == "PERMISSION_DENIED"

        one.channel = wires.dial(Service.NODE, Service.CONTROLLER, controller.rpc_listen)
        assert await refusal(one.report()) == "PERMISSION_DENIED"


async def test_a_node_cannot_pose_as_another_or_as_the_controller(wires):
    async with two_nodes(wires) as (_, one, other):
        gateway = rpc.Dialer(wires.settings("gateway"), Service.GATEWAY)
        assert await ask(wires.keep(gateway.worker(one.address))) == one.id.encode()
        as_other = gateway.worker(f"{other.id}@{one.settings.rpc_listen}")
        as_controller = wires.dial(Service.GATEWAY, Service.CONTROLLER, one.settings.rpc_listen)
        for channel in (wires.keep(as_other), as_controller):
            assert await refusal(ask(channel)) == "UNAVAILABLE"
        with pytest.raises(ServiceError, match="has not joined"):
            gateway.worker("unix:/run/any.sock")


async def test_a_node_gets_and_changes_nothing_of_the_sandboxes_of_another(wires):
    async with two_nodes(wires) as (controller, one, other):
        world = World(wires.folder)
        world.channels[Service.GATEWAY] = wires.dial(
            Service.GATEWAY, Service.CONTROLLER, controller.rpc_listen
        )
        await one.report()
        await world.api.CreateSecret(secret={"name": "key", "value": "s3", "hosts": ["a.test"]})
        box = await world.api.create(
            network_policy={"allow": ["a.test"]},
            secrets=[{"secret": "key", "placeholder_env": "KEY"}],
        )
        assert [each.value for each in one.worker.machines[box].egress.credentials] == ["s3"]

        other.worker.machines[box] = copy.deepcopy(one.worker.machines[box])
        other.worker.crash_guest(box)
        await other.report()

        async def told_to_drop_it():
            return box not in other.worker.machines

        await eventually(told_to_drop_it)
        assert await world.api.state(box) == "running"
        assert set(other.worker.calls) <= {"DeleteSandbox", "ForgetSandbox"}
        assert one.worker.vms() == {box}


async def test_enrolling_certifies_only_the_id_of_a_key_that_one_holds(wires):
    async with two_nodes(wires) as (controller, one, _):
        channel = wires.dial(Service.NODE, Service.CONTROLLER, controller.rpc_listen)
        enrol = enrolment_pb2_grpc.EnrolmentServiceStub(channel).Enrol
        [victim] = certificates.dns_names(one.identity.current.chain[0])
        key = certificates.new_key()
        names = x509.SubjectAlternativeName([x509.DNSName(victim)])
        asking = x509.CertificateSigningRequestBuilder().subject_name(x509.Name([]))
        asking = asking.add_extension(names, False).sign(key, SHA256())
        answer = await enrol(EnrolRequest(signing_request=asking.public_bytes(Encoding.PEM)))
        assert victim not in certificates.dns_names(certificates.parse_chain(answer.chain_pem)[0])

        def point(key):
            return key.public_key().public_bytes(Encoding.X962, PublicFormat.UncompressedPoint)

        head, *body, tail = certificates.signing_request(key).splitlines()
        swapped = base64.b64decode(b"".join(body)).replace(point(key), point(one.identity.key))
        forged = head + b"\n" + base64.encodebytes(swapped) + tail
        assert x509.load_pem_x509_csr(forged).public_key() == one.identity.key.public_key()
        for request in (forged, b"", b"x" * 5000):
            assert await refusal(enrol(EnrolRequest(signing_request=request))) == "INVALID_FIELD"


async def test_a_node_restarts_without_a_controller_and_renews_after_its_expiry(wires):
    controller = controller_settings(wires, node_certificate_seconds=3)
    async with run_controller(controller), new_node(wires, controller).running() as first:
        pass
    async with asyncio.timeout(60), FakeNode(first.settings).running() as node:
        assert node.id == first.id
        assert node.issuer.trust_root == (wires.pki / "egress-ca/ca.crt").read_bytes()

        async def expired():
            expiry = node.identity.current.chain[0].not_valid_after_utc
            return datetime.datetime.now(datetime.UTC) > expiry

        async def is_back():
            return not await refusal(node.report()) and guest_accepts(node.issuer.trust_root, node)

        await eventually(expired)
        async with run_controller(controller):
            await eventually(is_back)


async def test_nodes_follow_a_rotation_of_the_services_root(wires):
    async with two_nodes(wires) as (_, node, _):
        for step in Step:
            pki.rotate(wires.pki, Root.SERVICES, step)
            await eventually(lambda: is_under_the_new_ca(wires, node))
            assert await refusal(node.report()) == ""


async def test_a_node_asks_again_when_the_controller_gets_the_new_root_late(wires, monkeypatch):
    monkeypatch.setattr(enrolment, "LAGGING_SECONDS", 0.05)
    pki.rotate(wires.pki, Root.SERVICES, Step.TRUST)
    late = shutil.copytree(wires.pki / "node-ca", wires.folder / "late")
    pki.rotate(wires.pki, Root.SERVICES, Step.SWITCH)
    async with two_nodes(wires, node_ca_folder=late) as (_, node, _):
        assert not await is_under_the_new_ca(wires, node)
        shutil.copytree(wires.pki / "node-ca", late, dirs_exist_ok=True)
        await eventually(lambda: is_under_the_new_ca(wires, node))


async def test_guests_trust_every_nodes_proxy_and_no_node_holds_the_root(wires):
    root = read_material(wires.pki / "egress-ca")
    async with two_nodes(wires) as (_, one, other):
        assert guest_accepts(one.guests_trust[-1], other)
        assert guest_accepts(other.guests_trust[-1], one)
        assert not guest_accepts((wires.pki / "gateway/ca.crt").read_bytes(), one)
    held = b"".join(p.read_bytes() for p in one.settings.home.rglob("*") if p.is_file())
    assert held.count(b"BEGIN PRIVATE KEY") == 2
    assert certificates.key_pem(root.key) not in held
    _, intermediate = certificates.parse_chain(one.issuer.issue("a.test").certificate_pem)
    life = intermediate.not_valid_after_utc - datetime.datetime.now(datetime.UTC)
    assert life <= datetime.timedelta(days=1)
    assert certificates.extension(intermediate, x509.BasicConstraints).path_length == 0
    for use in ("node", "egress"):
        expiry = REGISTRY.get_sample_value("sandmesh_certificate_expiry_time_seconds", {"use": use})
        assert expiry == pytest.approx(intermediate.not_valid_after_utc.timestamp(), abs=600)


async def test_old_and_new_guests_trust_the_proxy_while_the_egress_root_is_replaced(wires):
    controller = controller_settings(wires)
    bundles, accepted = [], []
    async with run_controller(controller):
        for step in (None, *Step):
            if step:
                pki.rotate(wires.pki, Root.EGRESS, step)
            async with new_node(wires, controller).running() as node:
                bundles.append(node.guests_trust[-1])
                accepted.append([guest_accepts(bundle, node) for bundle in bundles])
    assert accepted == [[True], [True] * 2, [True] * 3, [False, True, True, True]]


async def test_an_egress_service_that_lost_its_intermediate_gets_another(wires):
    async with two_nodes(wires) as (_, node, _):
        node.issuer.delegated = False

        async def renewed():
            return len(node.guests_trust) == 2

        await eventually(renewed)
        stale = node.issuer.issue("a.test").certificate_pem
        with pytest.raises(ServiceError, match="another key"):
            node.issuer.accept(stale, node.issuer.trust_root)


async def test_the_controller_refuses_a_ca_that_is_unfit(wires):
    services = (wires.pki / "roots/services-current.pem").read_bytes()
    shared = shutil.copytree(wires.pki / "node-ca", wires.folder / "shared")
    for name in ("tls.crt", "tls.key"):
        (shared / name).write_bytes(services)
    for setting, folder, message in [
        ("egress_ca_folder", shared, "any node could pose as any service"),
        ("egress_ca_folder", wires.pki / "node-ca", "path length"),
        ("node_ca_folder", wires.pki / "egress-ca", "a CA that the services trust"),
        ("node_ca_folder", wires.pki / "gateway", "not a CA's certificate"),
        ("node_ca_folder", "", "a fleet needs it"),
    ]:
        with pytest.raises(StartupError, match=f"^SANDMESH_{setting.upper()}: .*{message}"):
            EnrolmentApi(controller_settings(wires, **{setting: folder}))


async def test_a_worker_needs_an_address_and_the_key_of_its_id(wires):
    with pytest.raises(StartupError, match=r"^SANDMESH_RPC_ADVERTISE"):
        FakeNode(wires.settings("node", rpc_listen="0.0.0.0:7072"))
    settings = wires.settings("node", rpc_advertise="Node-7")
    node, home = FakeNode(settings), settings.home / "worker"
    assert node.address == f"{node.id}@node-7:7072"
    WorkerRecord.advance(home / "worker.json", node.id)
    (home / "node.key").write_text("damaged")
    with pytest.raises(StartupError, match=r"node\.key .* restore it"):
        FakeNode(settings)
    (home / "node.key").unlink()
    with pytest.raises(StartupError, match=f"belongs to {node.id}"):
        WorkerRecord.advance(home / "worker.json", FakeNode(settings).id)
