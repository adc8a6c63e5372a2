"""All five services on Firecracker. `test_stack_on_firecracker.py` runs this where KVM works."""

from pathlib import Path

import pytest

from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.verify.boundaries import network
from sandmesh_checks.verify.subject import Subject
from sandmesh_common.host.volume import VolumeFiles
from tests.e2e.file_model import run_file_model
from tests.e2e.holdings import holdings, wait_for_holdings
from tests.ports.visitor import Visitor
from tests.proxy.conftest import (  # noqa: F401
    online_client,
    online_stack,
    sealed_internet,
)

# In Perl, since Python takes a nested guest long to start.
PAGE = r"HTTP/1.0 200 OK\r\n\r\nserved by a guest"
SERVER = f"""
use IO::Socket::INET; $| = 1;
my $listener = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8000", Listen => 5) or die;
print "listening";
while (my $c = $listener->accept) {{ sysread($c, $_, 9999); print $c "{PAGE}"; close $c }}
"""


@pytest.fixture
def stack(request):
    return request.getfixturevalue("online_stack")


@pytest.fixture
def client(request):
    return request.getfixturevalue("online_client")


def test_a_sandbox_runs_serves_parks_and_forks_with_no_virtualization_inside(stack, client):
    before = holdings(stack)
    ran = stack.cli("run", "--", "grep", "-m1", "^flags", "/proc/cpuinfo")
    assert (ran.returncode, "fpu" in ran.stdout.split()) == (0, True), ran.stderr
    assert not {"vmx", "svm"} & set(ran.stdout.split())

    with client.create(require_kvm=True) as parent:
        assert (parent.info.isolation, client.workers.list()[0].driver) == ("kvm", "firecracker")
        # The lab's disk is ext4, so this needs its XFS and loop modules.
        assert not Path("/lab").exists() or VolumeFiles(stack.home).image.exists()
        content = bytes(range(256)) * 4096
        parent.files.write("data", content)
        next(iter(parent.start(["perl", "-e", SERVER]).output()))
        counter = Counter.start(parent)
        assert counter.next() == 1
        parent.pause()
        parent.wake()
        assert counter.next() == 2
        parent.suspend()
        parent.wake()
        assert counter.next() == 3
        assert Visitor(parent.preview(8000).url).enter().get().body == b"served by a guest"
        child = counter.copied_into(parent.fork()[0])
        assert (counter.next(), counter.next(), child.next()) == (4, 5, 4)
        assert (child.on_disk(), child.box.files.read("data")) == ([1, 2, 3, 4], content)
        child.box.delete()
    wait_for_holdings(stack, before)


@pytest.mark.parametrize(
    "check",
    [network.deny_all, network.forged_dns, network.shared_address],
    ids=lambda check: check.name,
)
def test_the_network_boundary_holds(request, stack, client, check):
    subject = Subject(client, stack=stack, internet=request.getfixturevalue("sealed_internet"))
    request.addfinalizer(subject.remove_sandboxes)
    check.run(subject)


def test_a_built_template_runs_and_outlives_its_worker(stack, client, tmp_path):
    (tmp_path / "note").write_text("copied\n")
    (tmp_path / "Dockerfile").write_text("FROM base\nCOPY note /\nRUN echo built > ~/built\n")
    client.templates.build("app", context=tmp_path)
    with client.create("app") as box:
        counter = Counter.start(box)
        assert (box.run("cat /note ~/built").text, counter.next()) == ("copied\nbuilt\n", 1)
        stack.kill("worker")
        stack.wait_healthy(timeout=300)
        box.suspend()
        assert counter.next() == 2


def test_a_snapshots_disk_boots_cold_and_offline(client):
    with client.create() as box:
        box.files.write("note", "kept")
        snapshot = box.snapshot()
    with client.create(snapshot=snapshot.id, cold=True, offline=True) as cold:
        cold.suspend()
        assert cold.run("cat note; ls /sys/class/net").text == "keptlo\n"


def test_disks_equal_their_model(client):
    run_file_model(client, seed=1, steps=10)


def test_a_shell_a_diff_a_rollback_and_the_report(client):
    with client.create() as box:
        shell = box.shell()
        shell.run("A=1; echo one > note")
        point = box.snapshot()
        shell.run("A=2; echo two > note")
        (change,) = box.changes(since=point, diff=True)
        assert change.diff.endswith("-one\n+two\n")
        box.rollback(point)
        assert box.run_code("echo cell", language="bash").stdout == "cell\n"
        assert shell.run("echo $A; cat note").text == "1\none\n"
    report = client.reports.get(box.id)
    assert (len(report.commands), report.gaps) == (4, ())
    assert min(report.usage.cpu_seconds, report.usage.peak_memory_bytes) > 0
