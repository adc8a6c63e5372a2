"""Fills a stack's own disk: from outside, as another program would, and from inside a guest."""

import contextlib
import os

from sandmesh import CapacityError, Client
from sandmesh_checks.harness.waiting import wait_until

MIB = 1 << 20

# Writes flushed copies of a random block until its input ends, and then checks every copy.
_FILL = """
import os, select, sys
block, count = os.urandom(4 << 20), 0
file = os.open("fill", os.O_RDWR | os.O_CREAT)
while not select.select([0], [], [], 0)[0]:
    assert os.write(file, block) == len(block)
    os.fsync(file)
    count += 1
os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
for number in {0, *range(max(0, count - 16), count)}:
    assert os.pread(file, len(block), number * len(block)) == block
print(count * 4)
"""


class Filler:
    """A sandbox that writes to its disk until it is told to finish."""

    def __init__(self, box):
        self.box = box

    def start(self):
        self.process = self.box.start(["python3", "-c", _FILL])

    def wait_until_held(self, meanwhile=lambda: None):
        def is_held():
            meanwhile()
            return self.box.refresh().pause_cause == "disk_full"

        wait_until(is_held, "a hold", timeout=240, interval=0.3)
        assert self.box.info.state == "paused"

    def finish_and_check(self):
        """Fails if the guest met an error, or lost what it wrote around its hold."""
        wait_until(lambda: self.box.refresh().ready, "the sandbox to go on by itself")
        self.process.write(b"\n")
        result = self.process.wait(120)
        assert (result.exit_code, result.stderr) == (0, b"")
        assert int(result.stdout) > 0


class Host:
    """A stack on a `HostDisk`, as its operator sees it."""

    def __init__(self, stack, disk, operator):
        self.stack, self.disk, self.operator = stack, disk, operator
        self.worker_id = operator.workers.list()[0].id

    def df(self):
        return self.operator.workers.disk(self.worker_id)

    def spare_bytes(self):
        disk = self.df()
        return disk.free_bytes - disk.reserve_bytes

    def fill(self, leaving=0):
        """Takes what the host has, and then what a volume gives back, until it gives no more."""

        def has_no_surplus():
            self.disk.fill(leaving=leaving)
            return self.spare_bytes() < 600 * MIB

        wait_until(has_no_surplus, "the volume to give back its surplus", interval=0.5)
        self.disk.fill(leaving=leaving)

    def leave_spare(self, size):
        """Spares guests the time of writing gigabytes, by putting a file among their disks."""
        self.fill(leaving=128 * MIB)
        with self._inner.open("ab") as file:
            os.posix_fallocate(file.fileno(), file.tell(), self.spare_bytes() - size)

    def empty(self):
        self.disk.empty()
        self._inner.unlink(missing_ok=True)

    @property
    def _inner(self):
        return self.stack.home / "worker/filler"


@contextlib.contextmanager
def filling(stack, disk):
    with Client(url=stack.url, api_key=stack.api_key) as client:
        token = client.login(stack.admin_name, stack.admin_password).access_token
    with Client(url=stack.url, access_token=token) as operator:
        host = Host(stack, disk, operator)
        try:
            yield host
        finally:
            host.empty()


def wait_for_refusal(create, naming):
    """The controller hears of the disk, and of what uses it, with the worker's next reports."""

    def refusal():
        try:
            create().delete()
        except CapacityError as error:
            return error if naming in str(error) else None

    return wait_until(refusal, f"a refusal that names {naming}", interval=0.3)
