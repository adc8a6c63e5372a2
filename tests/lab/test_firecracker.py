"""The drivers' contract, on real Firecracker under its jailer."""

from tests.lab.container import docker_disk
from tests.lab.mirror import mirror

test_in_the_lab = mirror(
    "tests/drivers/contract",
    "tests/lab/with_kvm.py",
    timeout=1800,
    quick=(
        "tests/drivers/contract/test_confinement.py",
        "tests/drivers/contract/test_running.py::test_output",
        "tests/lab/with_kvm.py::test_a_restored_vm",
    ),
)
test_freed_memory_in_the_lab = mirror("tests/lab/freed_memory.py", timeout=1800)
test_a_container_in_the_lab = mirror(
    "tests/lab/container.py", timeout=3000, folders=lambda: [docker_disk().parent]
)
