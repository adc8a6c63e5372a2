"""`df` and `prune`: what uses the workers' disks, and dropping their caches."""

from collections.abc import Callable
from typing import Annotated, TypeVar

from typer import Argument

import sandmesh
from sandmesh.cli import options
from sandmesh.cli.access import connect_as_user
from sandmesh.cli.printing import complain, print_json, say, show_table, size
from sandmesh.errors import AuthenticationError, PermissionDeniedError, SandmeshError
from sandmesh.records import Pruned, WorkerDisk

T = TypeVar("T")

Workers = Annotated[
    list[str] | None, Argument(metavar="[WORKER]...", help="Ids or hosts. By default, all.")
]

_FREED_BY = {
    "sandboxes": "sandmesh rm",
    "snapshots": "sandmesh rm, sandmesh snapshot rm",
    "templates": "sandmesh template rm",
    "boot_snapshots": "sandmesh prune, if unused",
    "build_cache": "sandmesh prune",
    "store_cache": "sandmesh prune, if unused",
    "asset_cache": "sandmesh prune, if unused",
}


def df_command(workers: Workers = None, as_json: options.Json = False) -> int:
    """Needs an operator's login."""
    return _for_each(workers, lambda client, name: client.workers.disk(name), _show_disk, as_json)


def prune_command(workers: Workers = None, as_json: options.Json = False) -> int:
    """It removes only what can be made or fetched again. Needs an operator's login."""
    return _for_each(workers, lambda client, name: client.workers.prune(name), _show_freed, as_json)


def _for_each(
    names: list[str] | None,
    ask: Callable[["sandmesh.Client", str], T],
    show: Callable[[T], None],
    as_json: bool,
) -> int:
    """Asks every worker, even after another has failed."""
    status, results = 0, []
    with connect_as_user() as client:
        for name in names or [worker.id for worker in client.workers.list()]:
            try:
                results.append(ask(client, name))
            except (AuthenticationError, PermissionDeniedError):
                raise
            except SandmeshError as error:
                complain(str(error) if name in str(error) else f"{name}: {error}")
                status = 1
            else:
                if not as_json:
                    show(results[-1])
    if as_json:
        print_json(results)
    return status


def _show_disk(disk: WorkerDisk) -> None:
    say(
        f"{disk.worker_id}: {size(disk.free_bytes)} free, reserve {size(disk.reserve_bytes)}, "
        f"{disk.volume} volume"
    )
    if disk.held_sandboxes:
        say(f"Sandboxes paused until there is room: {disk.held_sandboxes}")
    say("")
    show_table(
        disk.uses,
        False,
        {
            "KIND": lambda use: _words(use.kind),
            "SIZE": lambda use: size(use.size_bytes),
            "FREED BY": lambda use: _FREED_BY.get(use.kind),
        },
    )
    say("")
    if disk.largest_sandboxes:
        show_table(
            disk.largest_sandboxes,
            False,
            {
                "SANDBOX": lambda use: use.sandbox_id,
                "SIZE": lambda use: size(use.size_bytes),
                "DELETING FREES": lambda use: size(use.exclusive_bytes),
            },
        )
        say("")


def _show_freed(pruned: Pruned) -> None:
    parts = ", ".join(f"{_words(use.kind)} {size(use.size_bytes)}" for use in pruned.freed)
    total = size(sum(use.size_bytes for use in pruned.freed))
    say(f"{pruned.worker_id}: " + (f"freed {total} ({parts})" if parts else "nothing to free"))


def _words(kind: str) -> str:
    return kind.replace("_", " ")
