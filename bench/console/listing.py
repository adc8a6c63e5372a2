"""Times the list's first page, with few sandboxes in the database and with many."""

from typing import Any

from sandmesh import Client
from sandmesh_bench.figures import Row, Series, Target
from sandmesh_checks.harness.failure import expect
from sandmesh_checks.harness.stack import Stack
from tests.console.copies import set_copies

FEW, MANY = 50, 5_000
PAGE = 50
# The sizes take turns, so that a change in the machine's load reaches both.
TURNS = 3
# Notes when the frame after the page's last row has been drawn, from the start of the navigation.
_WATCH = f"""
window.drawn = new Promise((resolve) => {{
  new MutationObserver((_, observer) => {{
    if (document.querySelectorAll("tbody tr").length < {PAGE}) return;
    observer.disconnect();
    requestAnimationFrame(() => setTimeout(() => resolve(performance.now())));
  }}).observe(document, {{ childList: true, subtree: true }});
}});
"""


def measure(stack: Stack, client: Client, page: Any, rounds: int) -> Row:
    """Loads the whole page anew for each sample. Its scripts are in the browser's cache."""
    series = {size: Series(f"the list's first page, of {size:,} sandboxes") for size in (FEW, MANY)}
    page.add_init_script(_WATCH)
    with client.create(labels={"team": "search", "job": "42"}) as original:
        original.suspend()
        try:
            for size in (FEW, MANY) * TURNS:
                set_copies(stack, original.id, size - 1)
                # The first load after the change is not counted.
                loads = [_load(stack, page) for _ in range(rounds + 1)]
                for milliseconds in loads[1:]:
                    series[size].add(milliseconds)
                listed = len(client.list(state="suspended"))
                expect(listed == size, f"{listed} sandboxes are listed, and not {size}")
        finally:
            set_copies(stack, original.id, 0)
    ratio = series[MANY].median / series[FEW].median
    return Row("list", series[MANY], [series[FEW]], targets=[Target("the ratio", ratio, 1.5)])


def _load(stack: Stack, page: Any) -> float:
    page.goto("about:blank")
    page.goto(f"{stack.url}/console/sandboxes")
    page.locator("tbody tr").nth(PAGE - 1).wait_for()
    return float(page.evaluate("drawn"))
