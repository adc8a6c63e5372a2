"""Works out which upstream release the running kernel is based on, and when it was built."""

import contextlib
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from sandmesh_common.host.facts import read

Version = tuple[int, int, int]

# The year in which each series came out. Reproducible builds state a fixed date, such as 1980, and
# one from before the series existed is not believed.
_SERIES_YEARS = {(0, 0): 2021, (6, 1): 2022, (6, 6): 2023, (6, 12): 2024, (6, 18): 2025}
_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")
_MONTH = f"(?P<month>{'|'.join(_MONTHS)})"
_WEEKDAY = f"(?P<weekday>{'|'.join(_WEEKDAYS)})"
# As `date` prints it, perhaps cut short, and as mail does.
_DATE_FORMS = (
    rf"{_WEEKDAY} {_MONTH} +(?P<day>\d\d?) (?:.* (?P<year>\d{{4}})$)?",
    rf"{_WEEKDAY}, +(?P<day>\d\d?) {_MONTH} (?P<year>\d{{4}})",
)


@dataclass(frozen=True)
class Kernel:
    """What is known of a kernel's version and patches."""

    # As `uname -r` prints it.
    release: str
    # It has every fix of this release. A release candidate counts as the release before.
    upstream: Version
    # Its name has no distribution's or builder's suffix, so nothing was backported to it.
    unmodified: bool
    # No later than this, if it states a date that can be believed.
    built: date | None
    live_patched: bool


def running_kernel(root: Path, today: date) -> Kernel:
    release = read(root / "proc/sys/kernel/osrelease")
    banner = read(root / "proc/sys/kernel/version")
    # Debian 12's and Ubuntu's releases stay at x.y.0, and each gives the real version elsewhere.
    debian = re.search(r"\bDebian (\d\S+)", banner)
    ubuntu = re.fullmatch(r"Ubuntu \S+ (\d\S+)", read(root / "proc/version_signature"))
    stated = debian or ubuntu
    upstream = _parse_version(stated[1] if stated else release)
    built = _build_date(banner, today)
    earliest = max(year for series, year in _SERIES_YEARS.items() if series <= upstream[:2])
    return Kernel(
        release,
        upstream,
        unmodified=not stated and bool(re.fullmatch(r"\d+\.\d+\.\d+", release)),
        built=built if built and built.year >= earliest else None,
        live_patched=any(read(on) == "1" for on in root.glob("sys/kernel/livepatch/*/enabled")),
    )


def _parse_version(text: str) -> Version:
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?", text)
    major, minor, patch = map(int, found.groups("0")) if found else (0, 0, 0)
    return major, minor, patch - bool(re.search(r"[-.~]rc\d", text))


def _build_date(banner: str, today: date) -> date | None:
    with contextlib.suppress(ValueError):
        if found := re.search(r"\((\d{4}-\d\d-\d\d)", banner):
            return date.fromisoformat(found[1])
        for found in filter(None, (re.search(form, banner) for form in _DATE_FORMS)):
            month, day = _MONTHS.index(found["month"]) + 1, int(found["day"])
            if found["year"]:
                return date(int(found["year"]), month, day)
            # The banner ends at 64 bytes, which costs Ubuntu's HWE kernels their year. The latest
            # year in which that day fell on that weekday is never too early.
            days = (date(year, month, day) for year in range(today.year, today.year - 12, -1))
            return next((d for d in days if _WEEKDAYS[d.weekday()] == found["weekday"]), None)
    return None
