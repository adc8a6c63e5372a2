"""Finds the longest stall of the page's main thread while 50 MiB of output arrive."""

import time
from collections.abc import Iterator
from typing import Any

from sandmesh import Client, Sandbox
from sandmesh_bench.figures import Row, Series
from sandmesh_checks.harness.stack import Stack

FLOOD_BYTES = 50 << 20
_LINES = "yes 'a line of a build log, which is about as long as most are'"
_NOISE = "head -c 1000003 /dev/urandom >/tmp/noise; while cat /tmp/noise; do :; done"
# What writes it, and whether on a terminal.
_FLOODS = {
    "lines": (_LINES, False),
    "one line": ("tr '\\0' x </dev/zero", False),
    "binary": (_NOISE, False),
    "lines, in a terminal": (_LINES, True),
}
_IDLE_SECONDS = 5
_FLOOD_TIMEOUT_MS = 600_000
# A timer can fire only while the main thread is free, so its longest gap is the longest stall.
_WATCH = """() => {
  let last = performance.now(), longest = 0;
  setInterval(() => {
    longest = Math.max(longest, performance.now() - last);
    last = performance.now();
  }, 4);
  window.takeStall = () => [longest, (longest = 0)][0];
}"""


def measure(stack: Stack, client: Client, page: Any, rounds: int) -> Iterator[Row]:
    """The floor is the same view, just before the output begins."""
    with client.create() as box:
        for name, (source, on_terminal) in _FLOODS.items():
            busy, idle = Series(f"longest stall in 50 MiB: {name}"), Series("the same view, idle")
            for _ in range(rounds):
                quiet, flooded, seconds = _sample(stack, box, page, source, on_terminal)
                idle.add(quiet)
                busy.add(flooded, {"seconds until its end is shown": seconds})
            yield Row(name, busy, [idle])


def _sample(
    stack: Stack, box: Sandbox, page: Any, source: str, on_terminal: bool
) -> tuple[float, float, float]:
    flood = f"({source}) 2>/dev/null | head -c {FLOOD_BYTES}"
    script = f"echo ready; read; {flood}; printf '\\n%9000s\\nlast words\\n'"
    process = box.start(script, pty=on_terminal)
    view = f"terminal?process={process.id}" if on_terminal else f"commands/{process.id}"
    page.goto(f"{stack.url}/console/sandboxes/{box.id}/{view}")
    shown = page.locator(".xterm-rows" if on_terminal else ".output")
    shown.get_by_text("ready").wait_for()
    page.evaluate(_WATCH)
    time.sleep(_IDLE_SECONDS)
    quiet, began = page.evaluate("takeStall()"), time.monotonic()
    process.write(b"\n")
    shown.get_by_text("last words").wait_for(timeout=_FLOOD_TIMEOUT_MS)
    return quiet, page.evaluate("takeStall()"), time.monotonic() - began
