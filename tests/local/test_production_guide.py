"""The commands of docs/production.md, as written, on machines with a real systemd."""

import re
import shutil
import subprocess

import pytest

from sandmesh_common.host.facts import kvm_absence
from tests.local.systemd_machine import new_machine
from tests.support.programs import ROOT

# `/dev/shm` is in a guest's memory alone.
FILL = """
mkdir app; printf 'FROM base\\nRUN echo built > ~/built\\n' > app/Dockerfile
sandmesh template build app app
for name in running parked; do
    sandmesh create app --alias $name
    sandmesh exec $name -- sh -c "echo $name > /dev/shm/mark; echo on disk > file"
done
sandmesh snapshot create parked --name saved
sandmesh suspend parked
"""
RECALL = "cat /dev/shm/mark file built"
# It stands in for pip, which has no index here. tests/upgrade changes the release.
FAKE_PIP = "#!/bin/sh\n! sandmesh status\n"


def guide() -> dict[str, list[str]]:
    """Each section's blocks of commands, by its heading."""
    sections = (ROOT / "docs/production.md").read_text().split("\n## ")[1:]
    blocks = {s.split("\n")[0]: re.findall(r"^```sh\n(.*?)^```", s, re.M | re.S) for s in sections}
    return {heading: found for heading, found in blocks.items() if found}


def recall(machine, name: str) -> str:
    return machine.run(f"sandmesh exec {name} -- {RECALL}").stdout


def join_by_cable(server, client) -> None:
    ends = [f"lan netns {server.pid}", f"lan netns {client.pid}"]
    subprocess.run("ip link add {} type veth peer name {}".format(*ends).split(), check=True)
    for number, machine in enumerate((server, client), start=1):
        machine.run(f"ip address add 192.0.2.{number}/24 dev lan; ip link set lan up")


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_home_is_backed_up_restored_elsewhere_upgraded_and_served_over_tls():
    blocks = guide()
    with new_machine() as first, new_machine(cache=False) as second:
        for machine in (first, second):
            machine.write("/etc/hosts", "127.0.0.1 localhost\n192.0.2.2 sandmesh.lan\n")
            machine.write("/opt/sandmesh/bin/pip", FAKE_PIP, mode=0o755)
            machine.boot()
        first.run(*blocks.pop("Run it as a service"))
        first.run(FILL)
        first.run(*blocks.pop("Back up"))
        assert recall(first, "running") == "running\non disk\nbuilt\n"
        first.run("sandmesh service uninstall")

        (backup,) = first.folder.glob("upper/var/backups/sandmesh/*")
        shutil.move(backup, second.shared / "backup")
        listed = second.run(*blocks.pop("Restore"), backup="/test/backup").stdout
        assert re.search(r"running +running", listed), listed
        assert re.search(r"parked +suspended", listed), listed
        second.run("sandmesh create --snapshot saved --alias copy")
        for name, mark in (("running", "running"), ("parked", "parked"), ("copy", "parked")):
            assert recall(second, name) == f"{mark}\non disk\nbuilt\n"
        assert second.run("sandmesh run --template app -- cat built").stdout == "built\n"
        second.run("sandmesh rm parked copy")

        second.run(*blocks.pop("Upgrade"))
        assert recall(second, "running") == "running\non disk\nbuilt\n"

        if kvm_absence():
            second.run("""echo 'driver = "qemu"' > /var/lib/sandmesh/sandmesh.toml""")
        on_the_server, on_the_client = blocks.pop("Serve a LAN over TLS")
        join_by_cable(first, second)
        second.run(on_the_server)
        first.run("rm -r .config/sandmesh")
        for name in ("sandmesh-ca.crt", "sandmesh-key"):
            first.run(f'printf %s "$text" > {name}', text=second.run(f"cat {name}").stdout)
        assert first.run(on_the_client).stdout == "hello\n"
        untrusting = first.run(on_the_client.replace("SANDMESH_CA_FILE", "UNUSED"), check=False)
        assert "certificate" in untrusting.stderr.lower()
    assert blocks == {}
