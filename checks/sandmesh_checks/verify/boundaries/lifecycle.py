"""Checks that a sandbox's memory, disk, processes and template survive its lifecycle."""

import secrets
import time
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh import Sandbox, SandmeshError
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.failure import Failure, control, expect
from sandmesh_checks.harness.guests import attempt, run
from sandmesh_checks.harness.stack import SERVICES, Stack
from sandmesh_checks.harness.vm_location import digest, vmm_pid
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_checks.verify.subject import Subject, check
from sandmesh_worker.drivers.jail import TEMPLATE_DISK
from sandmesh_worker.storage.assets import Template

TEMPLATE_DEVICE = "/dev/vdb"
OWN_DEVICE = "/dev/vdc"
# Both come from the disks themselves, and not from a restored page cache.
_READ_DISKS = f"""
    dd if=/var/tmp/mark iflag=direct status=none
    dd if={TEMPLATE_DEVICE} bs=64K count=4 iflag=direct status=none | cksum
"""
# A guest that spins gets more than that much CPU time in this long, even on a busy host.
SAMPLE_SECONDS = 0.5
SPINNING_SECONDS = 0.03


@dataclass
class State:
    """What a sandbox has been given, and must still have."""

    counter: Counter
    count: int
    disks: str
    template: str

    @classmethod
    def give(cls, box: Sandbox) -> "State":
        """Writes a mark to the sandbox's disk, and starts a counter in its memory."""
        mark = secrets.token_hex(16)
        blank = attempt(box, _READ_DISKS).text
        run(box, f"echo {mark} > /var/tmp/mark")
        state = cls(Counter.start(box), 0, run(box, _READ_DISKS), box.info.template_digest)
        control(mark in state.disks and mark not in blank, "a write does not show on the disk")
        state.survived("its start")
        return state

    def copied_into(self, child: Sandbox) -> "State":
        return replace(self, counter=self.counter.copied_into(child))

    def survived(self, what: str) -> None:
        """Fails unless the sandbox still has this state. `what` names the event, for the error."""
        box = self.counter.box
        self.count += 1
        try:
            info = box.refresh()
            expect(info.state == "running", f"the sandbox is {info.state}")
            expect(info.template_digest == self.template, "it has another template")
            count = self.counter.next()
            expect(count == self.count, f"a process counted {count}, and not {self.count}")
            expect(attempt(box, _READ_DISKS).text == self.disks, "its disks differ")
        except (Failure, SandmeshError) as error:
            raise Failure(f"after {what}: {error}") from None


@check(
    "pause",
    "A paused sandbox runs nothing, and wakes with its state and template",
    control="the same command uses the CPU before the pause and after it",
)
def pause(subject: Subject) -> None:
    box = subject.create(wake_on_use=False)
    state = State.give(box)
    spinner = box.start(["sh", "-c", "while :; do :; done"])

    def runs() -> bool:
        # By the host's clock. Silence would prove nothing, since nobody listens to a paused guest.
        before = box.usage().cpu_time
        time.sleep(SAMPLE_SECONDS)
        return box.usage().cpu_time - before > SPINNING_SECONDS

    wait_until(runs, "the control: a command to use the CPU")
    box.pause()
    expect(not runs(), "a paused sandbox goes on using the CPU")
    box.wake()
    wait_until(runs, "the command to run again")
    spinner.kill()
    state.survived("a pause")


@check(
    "suspend",
    "A suspended sandbox wakes with its state and template",
    control="the sandbox lacked that state until it was given it",
)
def suspend(subject: Subject) -> None:
    box = subject.create()
    state = State.give(box)
    # The second snapshot must also hold what the first brought back.
    for what in ("a suspend", "a second suspend"):
        box.suspend()
        expect(box.state == "suspended", "the sandbox was not suspended")
        box.wake()
        state.survived(what)


@check(
    "fork",
    "A fork has its parent's state and template, and shares no later change",
    control="each reads back its own later change",
)
def fork(subject: Subject) -> None:
    box = subject.create()
    parent = State.give(box)
    (copy,) = box.fork(labels=subject.labels)
    child = parent.copied_into(copy)
    child.survived("a fork")
    child.survived("a fork")
    written = run(copy, "echo child > /var/tmp/later; sync; cat /var/tmp/later")
    control(written == "child\n", "the child cannot write")
    parent.survived("being forked")
    expect(attempt(box, "test -e /var/tmp/later").exit_code, "the parent has its child's file")
    box.delete()
    child.survived("its parent's deletion")


@check(
    "template",
    "Root cannot change the template that other sandboxes start from",
    control="the same write succeeds on the guest's own disk",
)
def template(subject: Subject) -> None:
    box = subject.create()
    # A sector gets its own bytes again, so that a write that does get through harms nothing.
    write = "blockdev --setrw {0}; dd if={0} of={0} count=1 oflag=direct conv=notrunc"
    control(not attempt(box, write.format(OWN_DEVICE)).exit_code, "its own disk took no write")
    expect(attempt(box, write.format(TEMPLATE_DEVICE)).exit_code, "the template took a write")
    if subject.stack:
        _template_has_its_digest(subject.stack, box)


def _template_has_its_digest(stack: Stack, box: Sandbox) -> None:
    """Checks the disk that the VMM has open against the digest that the API reports."""
    stored = stack.home / "worker/assets/templates"
    disks = {each.digest: each.disk for each in map(Template.read, stored.glob("sha256-*"))}
    disk = digest(Path(f"/proc/{vmm_pid(stack, box)}/root", TEMPLATE_DISK))
    expect(disks.get(box.info.template_digest) == disk, "the template lacks its digest")


@check(
    "killed-service",
    "Running and suspended sandboxes keep their state when any service is killed",
    control="each service has a new process afterwards",
)
def killed_service(subject: Subject) -> None:
    stack = subject.own_stack()
    running, suspended = State.give(subject.create()), State.give(subject.create())
    suspended.counter.box.suspend()
    for service in SERVICES:
        killed = stack.kill(service)
        stack.wait_healthy()
        control(stack.pid(service) != killed, f"the {service} service was not killed")
        running.survived(f"killing the {service} service")
    suspended.counter.box.wake()
    suspended.survived("killing every service")
    _template_has_its_digest(stack, suspended.counter.box)


CHECKS = [pause, suspend, fork, template, killed_service]
