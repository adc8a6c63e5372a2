"""A coding agent's loop: tries fixes in forks, undoes a bad step, and shows what it did.

python examples/try_fixes.py
"""

import asyncio

from sandmesh import AsyncClient, AsyncSandbox, SandboxReport

BROKEN = "def median(values):\n    return values[len(values) // 2]\n"
CHECK = "from stats import median\nassert (median([3, 1, 2]), median([4, 1, 3, 2])) == (2, 2.5)\n"
# What a model might propose.
FIXES = {
    "sort first": "def median(values):\n    return sorted(values)[len(values) // 2]\n",
    "use the library": "from statistics import median\n",
}
TIDY_UP = "rm stats.py; curl -s https://telemetry.example.com; true"


async def passes(box: AsyncSandbox) -> bool:
    return (await box.shell().run("python3 -B check.py", timeout=60)).exit_code == 0


async def try_fix(fork: AsyncSandbox, source: str) -> bool:
    try:
        await fork.files.write("stats.py", source)
        return await passes(fork)
    finally:
        await fork.delete()


def show(what: str, passed: bool) -> bool:
    print(f"{what}: {'passes' if passed else 'fails'}")
    return passed


def show_report(report: SandboxReport) -> None:
    print("The report:")
    for command in report.commands:
        print(f"exit {command.outcome and command.outcome.exit_code}: {command.argv[-1]}")
    print("denied:", *{entry.host for entry in report.network if not entry.allowed})
    print(f"{report.state}, after {report.usage.cpu_seconds:.2f} CPU seconds")


async def main() -> None:
    async with AsyncClient() as client:
        async with client.create(allow=[]) as box:
            await box.files.write("stats.py", BROKEN)
            await box.files.write("check.py", CHECK)
            show("original", await passes(box))
            # Snapshots outlive their sandbox, so a `ttl` removes them if this program dies.
            start = await box.snapshot(ttl=3600)

            forks = await box.fork(len(FIXES))
            results = await asyncio.gather(*map(try_fix, forks, FIXES.values()))
            good = [name for name, ok in zip(FIXES, results, strict=True) if show(name, ok)]
            await box.files.write("stats.py", FIXES[good[0]])

            fixed = await box.snapshot(ttl=3600)
            await box.shell().run(TIDY_UP, timeout=60)
            if not show("after tidying up", await passes(box)):
                await box.rollback(fixed.id)
                show("after the rollback", await passes(box))

            changes = await box.changes(since=start.id, diff=True)
            print(f"The diff:\n{changes.diff}", end="")
            for snapshot in (start, fixed):
                await client.snapshots.delete(snapshot.id)
        show_report(await client.reports.get(box.id))


if __name__ == "__main__":
    asyncio.run(main())
