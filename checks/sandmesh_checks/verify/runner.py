"""Runs checks against a subject, and removes what they made."""

import contextlib
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from sandmesh import SandmeshError
from sandmesh.cli.printing import complain
from sandmesh.records import Worker
from sandmesh_checks.harness.failure import Failure, NotTested, expect
from sandmesh_checks.harness.guests import run
from sandmesh_checks.harness.vm_location import digest, locate_vm, vmm_pid
from sandmesh_checks.verify.boundaries.catalog import WITHOUT_WORKER, boundaries
from sandmesh_checks.verify.report import Outcome, Report, Result
from sandmesh_checks.verify.subject import Check, Subject

# A detail may quote the guest.
MAX_DETAIL_CHARACTERS = 600
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def ignore_stop_signals() -> None:
    """Ignores stop signals from now on, here and in children, so that the clean-up finishes."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def run_check(check: Check, subject: Subject) -> Result:
    outcome: Outcome = "passed"
    detail, started = "", time.monotonic()
    try:
        check.run(subject)
    except NotTested as lack:
        outcome, detail = "not_tested", str(lack)
    except Exception as error:
        # Whatever kept a check from its end, it has proved nothing.
        outcome, detail = "failed", _describe(error)
    seconds = round(time.monotonic() - started, 1)
    return Result(check.name, subject.worker, outcome, check.claim, check.control, detail, seconds)


def verify(
    subject: Subject, workers: Sequence[Worker], only: Sequence[str], report: Report
) -> None:
    """Runs the chosen checks on each usable worker, and adds their results to `report`."""
    deployed = subject.stack is None
    subjects = [replace(subject, worker=worker.id if deployed else None) for worker in workers]
    with _removing_sandboxes(subject, report):
        usable = [
            each
            for worker, each in zip(workers, subjects, strict=True)
            if _record_worker(worker, each, report)
        ]
        for boundary, checks in boundaries(deployed=deployed).items():
            chosen = [check for check in checks if not only or {boundary, check.name} & {*only}]
            if left_out := [check.name for check in checks if check not in chosen]:
                report.not_tested.append(f"{boundary} {', '.join(left_out)}: left out by --only")
            if not chosen:
                continue
            results = report.boundaries[boundary] = []
            for each in usable[: 1 if boundary in WITHOUT_WORKER else None]:
                complain(f"checking {boundary}" + (f" on {each.worker}" if each.worker else ""))
                for check in chosen:
                    results.append(run_check(check, each))
                    # If this fails, the last attempt reports it.
                    with contextlib.suppress(SandmeshError):
                        subject.remove_sandboxes()


def _record_worker(worker: Worker, subject: Subject, report: Report) -> bool:
    """Notes what a sandbox there is made of, and says whether one could be made."""
    facts = {
        "id": worker.id,
        "host": worker.host,
        "driver": worker.driver,
        "driver_version": worker.driver_version,
        "driver_reason": worker.driver_reason,
        "isolation": worker.isolation or "unknown",
    }
    report.workers.append(facts)
    try:
        expect(worker.healthy, worker.problem or "it is not healthy")
        with subject.create() as box:
            expect(box.info.worker_id == worker.id, f"a sandbox went to {box.info.worker_id}")
            facts["guest_kernel_version"] = run(box, ["uname", "-r"]).strip()[
                :MAX_DETAIL_CHARACTERS
            ]
            facts["template_digest"] = box.info.template_digest
            if stack := subject.stack:
                for name, value in locate_vm(stack, box).boot_spec.platform:
                    facts[f"{name}_digest"] = value
                facts["vmm_digest"] = digest(Path(f"/proc/{vmm_pid(stack, box)}/exe"))
    except (Failure, SandmeshError) as error:
        report.errors.append(f"worker {worker.id} could not be checked: {_describe(error)}")
        return False
    return True


@contextlib.contextmanager
def _removing_sandboxes(subject: Subject, report: Report) -> Iterator[None]:
    try:
        yield
    finally:
        ignore_stop_signals()
        try:
            subject.remove_sandboxes()
        except SandmeshError as error:
            ((name, value),) = subject.labels.items()
            problem = f"sandboxes may be left ({error}); run `sandmesh rm -l {name}={value}`"
            report.errors.append(problem)


def _describe(error: Exception) -> str:
    known = isinstance(error, Failure | SandmeshError)
    return (str(error) if known else repr(error)).strip()[:MAX_DETAIL_CHARACTERS]
