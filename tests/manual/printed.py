"""Compares what a page says is printed with what was printed."""

import re

# What differs from run to run: a duration or an age, and the pid that `pgrep -a` puts first.
_VARYING = re.compile(r"\b\d+(\.\d+)?[smh]\b|^\d+(?= python3 )")


def _lines(text: str) -> list[str]:
    """Columns are as wide as their content, so neither spacing nor blank lines count."""
    return [_VARYING.sub("#", " ".join(line.split())) for line in text.splitlines() if line.strip()]


def matches(shown: str, printed: str) -> bool:
    """In `shown`, a line of `...` stands for any lines, and within a line for any text."""
    pattern = "".join(
        r"(.*\n)*" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in _lines(shown)
    )
    return bool(re.fullmatch(pattern, "".join(f"{line}\n" for line in _lines(printed))))
