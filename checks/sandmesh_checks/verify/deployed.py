"""`sandmesh verify --deployed`: runs the checks that the public API allows, on every worker."""

from collections.abc import Sequence

from sandmesh import AuthenticationError
from sandmesh.cli.access import connect_as_user
from sandmesh_checks.harness.failure import Failure, expect
from sandmesh_checks.verify.report import Report
from sandmesh_checks.verify.runner import verify
from sandmesh_checks.verify.subject import Subject

NEEDS_OPERATOR = "--deployed chooses each sandbox's worker, so log in as an operator first"


def verify_deployment(
    names: Sequence[str],
    allowed_site: str | None,
    blocked_sites: Sequence[str],
    only: Sequence[str],
    report: Report,
) -> None:
    try:
        client = connect_as_user()
    except AuthenticationError as error:
        raise Failure(f"{NEEDS_OPERATOR} ({error})") from None
    with client:
        user = client.identity().user
        expect(user and user.operator, NEEDS_OPERATOR)
        workers = client.workers.list()
        expect(workers, "the deployment has no worker")
        for name in names:
            known = any(name in (worker.id, worker.host) for worker in workers)
            expect(known, f"there is no worker {name}; see `sandmesh worker ls`")
        chosen = [each for each in workers if not names or {each.id, each.host} & {*names}]
        report.not_tested += [
            "The host's canary, and the digests of the VMM, kernel and agent, which need the host",
            "Each worker's kernel and set-up; run `sandmesh doctor --node` there",
            *(
                f"Worker {each.id}, which --worker left out"
                for each in workers
                if each not in chosen
            ),
        ]
        subject = Subject(client, allowed_site=allowed_site, blocked_sites=blocked_sites)
        verify(subject, chosen, only, report)
