"""The drivers' contract, on real Firecracker under its jailer."""

from tests.lab.container import docker_disk
from tests.lab.mirror import mirror

test_in_the_lab = mirror(
    "tests/drivers/contract",
    "tests/lab/with_kvm.py",
    timeout=1800,
    slow=(
        *(
            f"tests/drivers/contract/test_{name}.py"
            for name in ("giving_back", "machine", "recovery", "running", "versions")
        ),
        # It boots a guest of its own.
        "tests/lab/with_kvm.py::test_auto_chooses",
    ),
)
test_freed_memory_in_the_lab = mirror("tests/lab/freed_memory.py", timeout=1800, slow=("tests",))
test_a_container_in_the_lab = mirror(
    "tests/lab/container.py", timeout=3000, slow=("tests",), folders=lambda: [docker_disk().parent]
)
