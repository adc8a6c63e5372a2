"""The checks of what a machine offers its guest: on a real guest, and on a fake one's answers."""

import json
from types import SimpleNamespace

import pytest

from sandmesh_checks.verify.boundaries import machine, network, services
from sandmesh_checks.verify.runner import run_check
from sandmesh_checks.verify.subject import Subject

USUAL = ["sse2", "lm"]


@pytest.mark.parametrize(
    "check", [*machine.CHECKS, network.offline, *services.CHECKS], ids=lambda check: check.name
)
def test_it_holds_for_a_real_guest(stack, client, check):
    subject = Subject(client, stack=stack)
    try:
        result = run_check(check, subject)
    finally:
        subject.remove_sandboxes()
    assert (result.outcome, result.detail) == ("passed", "")


@pytest.mark.parametrize(
    ("check", "answer", "detail"),
    [
        (machine.no_nesting, {"/proc/cpuinfo": [*USUAL, "svm"], "CPUID": USUAL}, "info shows svm"),
        (machine.no_nesting, {"/proc/cpuinfo": USUAL, "CPUID": [*USUAL, "vmx"]}, "CPUID shows vmx"),
        (machine.no_nesting, {"/proc/cpuinfo": USUAL, "CPUID": []}, "nothing is proved"),
        (machine.disk_flush, ["write through", 2, 0], "the guest never flushes it"),
        (machine.disk_flush, ["write back", 2, 0], "sent the disk no flush"),
        (machine.disk_flush, ["write back", 0, 0], "nothing is proved"),
    ],
)
def test_it_fails_for_a_fake_guest_without_the_defence(monkeypatch, check, answer, detail):
    monkeypatch.setattr(machine, "python", lambda *_: json.dumps(answer))
    result = run_check(check, SimpleNamespace(worker=None, create=lambda: None))
    assert (result.outcome, detail in result.detail) == ("failed", True)
