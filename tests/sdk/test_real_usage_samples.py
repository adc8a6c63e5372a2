"""A real sandbox's usage over time."""

import json

import pytest

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until

HOG = "held = bytearray(b'x') * (100 << 20)\nwhile True: pass"


@pytest.mark.slow
def test_samples_show_a_load_and_outlast_a_suspend_and_a_new_worker():
    with (
        start_stack() as stack,
        Client(url=stack.url, api_key=stack.api_key) as client,
        client.create() as box,
    ):
        idle, *_ = wait_until(box.usage_samples, "a sample")
        box.start(["python3", "-c", HOG])

        def loaded():
            last = box.usage_samples()[-1]
            return last.cpu_percent > idle.cpu_percent and last.memory_bytes > 100 << 20

        wait_until(loaded, "a sample of the load")
        assert idle.memory_bytes < 100 << 20
        box.suspend()
        before = box.usage_samples()
        stack.kill("worker")
        stack.wait_healthy()
        assert box.usage_samples()[: len(before)] == before
        assert box.state == "suspended"

        box.wake()
        wait_until(lambda: len(box.usage_samples()) > len(before) + 1, "samples after the wake")
        assert box.usage_samples(end=idle.start_time) == [idle]
        listed = json.loads(stack.cli("stats", "--since", "1h", "--json", box.id).stdout)
        assert listed[0]["memory_bytes"] == idle.memory_bytes
        assert "%" in stack.cli("stats", "--since", "1h").stdout
