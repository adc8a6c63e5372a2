"""What a check is, and what it runs against."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandmesh import Client, Sandbox
from sandmesh_checks.harness.failure import NotTested
from sandmesh_checks.harness.internet.namespace import Internet
from sandmesh_checks.harness.stack import Stack

LABEL = "sandmesh-verify"
# What a run that is killed outright has made ends by itself after this long.
LIFETIME_SECONDS = 3600


@dataclass(frozen=True)
class Subject:
    """A deployment, or one worker of it. Only a temporary stack has a `stack` and an `internet`."""

    client: Client
    worker: str | None = None
    stack: Stack | None = None
    internet: Internet | None = None
    # Test sites that the operator names, as URLs.
    allowed_site: str | None = None
    blocked_sites: Sequence[str] = ()
    labels: dict[str, str] = field(default_factory=lambda: {LABEL: secrets.token_hex(8)})
    # What one check has learnt, for the next.
    findings: dict[str, Any] = field(default_factory=dict)

    def create(self, **options: Any) -> Sandbox:
        """Creates a sandbox that by default denies all, whatever the project's default policy."""
        defaults: dict[str, Any] = {"allow": [], "idle_action": "none", "ttl": LIFETIME_SECONDS}
        return self.client.create(labels=self.labels, worker=self.worker, **defaults | options)

    def remove_sandboxes(self) -> None:
        self.client.purge(labels=self.labels)

    def own_stack(self) -> Stack:
        """Returns the temporary stack. Raises `NotTested` on a deployment."""
        if self.stack is None:
            raise NotTested("it needs the host; run `sandmesh verify` there")
        return self.stack

    def own_internet(self) -> Internet:
        """Resets the test internet and returns it. Raises `NotTested` on a deployment."""
        if self.internet is None:
            raise NotTested(
                "it needs the isolated test internet; run `sandmesh verify` on the host"
            )
        self.internet.reset()
        return self.internet


@dataclass(frozen=True)
class Check:
    """One claim about a boundary, its positive control, and the function that tests both."""

    name: str
    claim: str
    control: str
    # Raises `Failure` or `NotTested`.
    run: Callable[[Subject], None]


def check(name: str, claim: str, *, control: str) -> Callable[[Callable[[Subject], None]], Check]:
    return lambda run: Check(name, claim, control, run)
