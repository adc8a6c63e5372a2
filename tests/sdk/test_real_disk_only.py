"""Saving the disk alone, while a real guest goes on writing."""

import pytest

from sandmesh_checks.harness.waiting import wait_until

# It prints a count only once it has written that many bytes.
WRITER = """
import itertools, time
with open("written", "wb", buffering=0) as file:
    for count in itertools.count(1):
        file.write(b"x")
        print(count, flush=True)
        time.sleep(0.002)
"""


@pytest.mark.slow
def test_no_write_that_returned_is_lost_and_a_snapshot_leaves_the_disk_writable(client):
    with client.create() as box:
        writer = box.start(["python3", "-c", WRITER])

        def reported():
            return b"".join(chunk.data for chunk in writer.output(follow=False)).count(b"\n")

        wait_until(reported, "a first write")
        saved = box.snapshot(disk_only=True)
        after_snapshot = reported()
        wait_until(lambda: reported() > after_snapshot + 20, "writes after the snapshot")
        client.snapshots.delete(saved.id)

        box.suspend(disk_only=True)
        box.wake()
        assert int(box.run("wc -c < written").text) >= reported() > after_snapshot
