"""Makes a Python kernel's results what programs for E2B's interpreter expect.

A table also comes as `e2b/data`, and a figure as `e2b/chart`. An image that is saved is displayed.
Like the kernel, it must suit Python 3.8 and import nothing of ours.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

# More values than this would hardly fit in a result, and take seconds to convert.
_MAX_TABLE_VALUES = 300_000


def install(shell: Any, describe_figure: Callable[..., object]) -> None:
    formatters = shell.display_formatter.formatters
    formatters["text/plain"].max_seq_length = 0
    for kind in (dict, list):
        formatters["application/json"].for_type(kind, _as_json)
    _add_formatter(shell, "e2b/data", "pandas", "DataFrame", _columns)
    describe = functools.partial(describe_figure, plain=plain)
    _add_formatter(shell, "e2b/chart", "matplotlib.figure", "Figure", describe)
    with contextlib.suppress(ImportError):
        _display_saved_images()


def plain(value: Any) -> Any:
    """Turns numpy's, pandas' and `datetime`'s values into JSON's, or raises `TypeError`."""
    kind = type(value).__name__
    if value is None or kind in ("NAType", "NaTType", "MaskedConstant"):
        return None
    if isinstance(value, (str, int)):
        return value
    if isinstance(value, float) or kind in ("Decimal", "Fraction"):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {str(plain(key)): plain(each) for key, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [plain(each) for each in value]
    if kind == "datetime64":
        # In a finer unit it would become a number.
        return plain(value.astype("datetime64[us]").item())
    if kind == "Period":
        # A month or a week is not its first day.
        return str(value) if (value.end_time - value.start_time).days else plain(value.start_time)
    if hasattr(value, "isoformat"):
        return value.isoformat()
    if type(value).__module__.startswith("numpy"):
        return plain(value.tolist())
    raise TypeError(f"{kind} is not JSON")


def _as_json(value: object) -> object:
    try:
        return plain(value)
    except Exception:
        return None


def _columns(table: Any) -> dict[str, list[object]] | None:
    def plain_or_text(value: object) -> object:
        try:
            return plain(value)
        except TypeError:
            return str(value)

    if table.size > _MAX_TABLE_VALUES:
        return None
    return {str(name): list(map(plain_or_text, column)) for name, column in table.items()}


def _add_formatter(
    shell: Any, mime: str, module: str, name: str, convert: Callable[[Any], object]
) -> None:
    """Adds a MIME type for a class. IPython's `for_type` would be undone by `%matplotlib`."""
    from IPython.core.formatters import BaseFormatter

    def call(_: object, value: object) -> object:
        # A value of the class can only exist once a cell has imported its module.
        if isinstance(value, getattr(sys.modules.get(module), name, ())):
            # The picture or the text must not be lost for want of its data.
            with contextlib.suppress(Exception):
                return convert(value)
        return None

    formatter = type("Formatter", (BaseFormatter,), {"__call__": call})
    shell.display_formatter.formatters[mime] = formatter(parent=shell.display_formatter)


def _display_saved_images() -> None:
    """Matplotlib's `savefig` goes this way too."""
    from IPython.display import display
    from PIL.Image import Image

    save = Image.save

    @functools.wraps(save)
    def save_and_display(image: object, fp: object, *arguments: object, **options: object) -> None:
        save(image, fp, *arguments, **options)
        if isinstance(fp, str):
            display(image)

    Image.save = save_and_display
