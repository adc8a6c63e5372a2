"""Runs the callers beside the faults, and checks what is left."""

import contextlib
import random
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from sandmesh import Client
from sandmesh_checks.harness.stack import Stack
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.chaos.caller import Caller
from tests.e2e.chaos.faults import LABELS, Faults
from tests.e2e.chaos.schedule import Schedule
from tests.e2e.chaos.tally import Tally
from tests.e2e.filling import Host
from tests.e2e.holdings import holdings, wait_for_holdings
from tests.support.host_disk import HostDisk

CALLERS = 2
# The worker keeps room for every VM's memory.
DISK_SIZE = "12G"
RETRY_SECONDS = 120


def run_chaos(
    stack: Stack, disk: HostDisk | None = None, *, seed: int, operations: int, kills: int
) -> Tally:
    """Without a `disk`, only services are killed.

    The seed fixes the victims and the first requests. Where each kill lands is up to the scheduler.
    """
    chance, tally, before = random.Random(seed), Tally(), holdings(stack)
    with (
        Client(url=stack.url, api_key=stack.api_key, retry_timeout=RETRY_SECONDS) as client,
        _host(stack, disk, client) as host,
    ):
        faults = Faults(stack, client, host)
        callers = [
            Caller(str(number), client, random.Random(chance.random()), faults, tally)
            for number in range(CALLERS)
        ]

        with ThreadPoolExecutor(CALLERS) as pool:
            running = [pool.submit(caller.run) for caller in callers]
            try:
                Schedule(faults, tally, chance, callers, running).run(operations, kills)
            finally:
                tally.over = True
            for future in running:
                future.result()
            stack.wait_healthy()
            list(pool.map(Caller.check_all, callers))
        with tally.judging("the end"):
            _remove_all(stack, client, before)
    return tally


@contextlib.contextmanager
def _host(stack: Stack, disk: HostDisk | None, client: Client) -> Iterator[Host | None]:
    if disk is None:
        yield None
        return
    token = client.login(stack.admin_name, stack.admin_password).access_token
    with Client(url=stack.url, access_token=token, retry_timeout=RETRY_SECONDS) as operator:
        yield Host(stack, disk, operator)


def _remove_all(stack: Stack, client: Client, before: set[str]) -> None:
    wait_until(lambda: not client.operations.list(open_only=True), "every operation to end")
    client.purge(labels=LABELS)
    for snapshot in client.snapshots.list(labels=LABELS):
        client.snapshots.delete(snapshot.id)
    wait_for_holdings(stack, before)
