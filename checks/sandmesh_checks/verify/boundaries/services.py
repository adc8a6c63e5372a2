"""Checks which users the services of `sandmesh up` run as, by asking the host's kernel."""

from collections.abc import Iterator

from sandmesh_checks.harness.failure import control, expect
from sandmesh_checks.verify.boundaries.vmm import capabilities, threads
from sandmesh_checks.verify.subject import Subject, check

UNPRIVILEGED = ("gateway", "tokens", "controller")


def _ids(pid: int, *kinds: str) -> set[str]:
    return {number for status in threads(pid) for kind in kinds for number in status[kind].split()}


def _privileges(pid: int) -> Iterator[str]:
    if "0" in _ids(pid, "Uid", "Gid", "Groups"):
        yield "it has root's user or group id"
    yield from capabilities(pid)


@check(
    "service-users",
    "Gateway, tokens and controller each run as an unprivileged user of their own",
    control="the same inspection finds the worker privileged",
)
def service_users(subject: Subject) -> None:
    stack = subject.own_stack()
    control(list(_privileges(stack.pid("worker"))), "the worker passed too")
    taken: set[str] = set()
    for service in UNPRIVILEGED:
        pid = stack.pid(service)
        faults = dict.fromkeys(_privileges(pid))
        expect(not faults, f"{service} is privileged: {'; '.join(faults)}")
        uids = _ids(pid, "Uid")
        expect(not uids & taken, f"{service} has another service's user id")
        taken |= uids


CHECKS = [service_users]
