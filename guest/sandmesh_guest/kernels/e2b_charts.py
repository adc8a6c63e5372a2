"""Reads the data back out of a matplotlib figure, in the form that E2B's SDKs call a chart.

Like the kernel, it must suit Python 3.8 and import nothing of ours.
"""

# ruff: noqa: B905
from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Callable
from numbers import Real
from typing import Any

# More points than this would hardly fit in a result.
_MAX_POINTS = 100_000
_UNKNOWN: dict[str, Any] = {"type": "unknown", "elements": []}
# As in "Time (s)" or "Time [s]".
_UNIT = re.compile(r"\s\(([^)]*)\)|\[([^\]]*)\]")


def describe(figure: Any, plain: Callable[[Any], Any]) -> dict[str, Any] | None:
    """The figure's chart, if it has data. `plain` makes JSON of the values."""
    shown = [axes for axes in figure.axes if axes.has_data() and axes.get_label() != "<colorbar>"]
    charts = [plain({"title": axes.get_title() or None, **_chart(axes)}) for axes in shown]
    if len(charts) > 1:
        title = figure._suptitle.get_text() if figure._suptitle else ""
        return {"type": "superchart", "title": title, "elements": charts}
    return charts[0] if charts else None


def _chart(axes: Any) -> dict[str, Any]:
    from matplotlib.collections import PathCollection
    from matplotlib.container import BarContainer, ErrorbarContainer
    from matplotlib.patches import Wedge

    if axes.name == "3d":
        return _UNKNOWN
    # Leaving out those that only mark a level, as `axhline` does, and the caps of error bars.
    lines = [line for line in axes.lines if line.get_transform() is axes.transData]
    caps = {
        cap for each in axes.containers if isinstance(each, ErrorbarContainer) for cap in each[1]
    }
    lines = [line for line in lines if line not in caps]
    if bars := [each for each in axes.containers if isinstance(each, BarContainer)]:
        return _bar_chart(axes, bars)
    if wedges := [patch for patch in axes.patches if isinstance(patch, Wedge)]:
        names = _legend_names(axes)
        return {"type": "pie", "elements": [_slice(names, wedge) for wedge in wedges]}
    for lying in (False, True):
        if boxes := _boxes(axes, lines, lying):
            return {"type": "box_and_whisker", **_labels(axes, lying), "elements": boxes}
    dots = [each for each in axes.collections if isinstance(each, PathCollection)]
    # Seaborn adds empty artists, for its legend.
    lines = [line for line in lines if len(line.get_xydata())]
    if dots and not lines:
        return _point_chart("scatter", axes, [(each, *each.get_offsets().T) for each in dots])
    # As in a violin plot.
    only_strokes = axes.collections and all(len(line.get_xydata()) <= 2 for line in lines)
    if lines and not (dots or axes.images or only_strokes):
        return _point_chart("line", axes, [(line, *line.get_data()) for line in lines])
    return _UNKNOWN


def _labels(axes: Any, lying: bool = False) -> dict[str, Any]:
    """The axes' labels and units. A chart that lies on its side is described as if it stood."""
    labels = [axes.get_xlabel(), axes.get_ylabel()]
    described = {}
    for name, label in zip("yx" if lying else "xy", labels):
        unit = _UNIT.search(label)
        described[f"{name}_label"] = label or None
        described[f"{name}_unit"] = unit and (unit[1] or unit[2])
    return described


def _legend_names(axes: Any) -> dict[object, str]:
    """By colour, each entry of the legend that is alone in it and is no drawn artist's label."""
    legend = axes.get_legend()
    handles = getattr(legend, "legend_handles", ())
    if not handles:
        return {}
    # Seaborn labels empty lines and bars, in place of those that have the data.
    drawn = [line for line in axes.lines if len(line.get_xydata())]
    drawn += [each for each in axes.patches if _label(each) and each.get_extents().size.any()]
    taken = set(map(_label, (*drawn, *axes.containers, *axes.collections)))
    names = defaultdict(list)
    for handle, text in zip(handles, legend.get_texts()):
        if text.get_text() not in taken:
            names[_colour(handle)].append(text.get_text())
    return {colour: texts[0] for colour, texts in names.items() if colour and len(texts) == 1}


def _label(artist: Any) -> str:
    # Matplotlib's own names for what has none begin with an underscore.
    label = str(artist.get_label() or "")
    return "" if label.startswith("_") else label


def _name(legend_names: dict[object, str], artists: list[Any], default: str) -> str:
    """Names a series by its own label, or else by the legend's entry in its colour."""
    own = next(filter(None, map(_label, artists)), "")
    return own or legend_names.get(_colour(artists[-1]), default)


def _colour(artist: Any) -> object:
    """The colour of a line or a bar. Dots may have many."""
    from matplotlib.colors import to_hex
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    if isinstance(artist, Line2D):
        return to_hex(artist.get_color())
    return to_hex(artist.get_facecolor()) if isinstance(artist, Patch) else None


def _scale(axis: Any) -> str:
    converter = axis.get_converter() if hasattr(axis, "get_converter") else axis.converter
    name = type(converter).__name__
    if "Date" in name or "Period" in name:
        return "datetime"
    return "categorical" if "Category" in name else str(axis.get_scale())


def _values(axis: Any, data: Any) -> list[Any]:
    """Positions along an axis, as dates if it shows those. Some are dates already."""
    positions = list(data)
    if _scale(axis) != "datetime" or not all(isinstance(each, Real) for each in positions):
        return positions
    if frequency := getattr(axis, "freq", None):
        # pandas counts the periods of a regular series.
        from pandas import Period

        return [Period(ordinal=int(each), freq=frequency) for each in positions]
    from matplotlib.dates import num2date

    return list(map(num2date, positions))


def _point_chart(kind: str, axes: Any, series: list[Any]) -> dict[str, Any]:
    if sum(len(x) for _, x, _ in series) > _MAX_POINTS:
        return _UNKNOWN
    chart = {"type": kind, **_labels(axes)}
    for name, axis in (("x", axes.xaxis), ("y", axes.yaxis)):
        chart[f"{name}_scale"] = _scale(axis)
        chart[f"{name}_ticks"] = _values(axis, map(float, axis.get_ticklocs()))
        chart[f"{name}_tick_labels"] = _tick_labels(axis)
    names = _legend_names(axes)
    chart["elements"] = [
        {
            "label": _name(names, [artist], f"{kind.title()} {index}"),
            "points": list(zip(_values(axes.xaxis, x), _values(axes.yaxis, y))),
        }
        for index, (artist, x, y) in enumerate(series)
    ]
    return chart


def _tick_labels(axis: Any) -> list[str]:
    """From the formatter, since an axis that is shared draws none."""
    return list(axis.get_major_formatter().format_ticks(axis.get_ticklocs()))


def _categories(axis: Any, positions: list[float], *, grouped: bool = False) -> list[Any]:
    """Names each position by its nearest tick, if that was placed for it alone, or by itself."""
    is_dates = _scale(axis) == "datetime"
    own = _values(axis, positions) if is_dates else [f"{each:.10g}" for each in positions]
    ticks = sorted(zip(axis.get_ticklocs(), _tick_labels(axis)))
    locator = type(axis.get_major_locator()).__name__
    if not ticks or locator not in ("FixedLocator", "StrCategoryLocator"):
        return own
    midpoints = [(ticks[i][0] + ticks[i + 1][0]) / 2 for i in range(len(ticks) - 1)]
    nearest = [ticks[bisect.bisect(midpoints, position)] for position in positions]
    is_one_each = len(set(nearest)) == len(nearest)
    # A tick that was given no label shows its own position. Only a group is placed around that.
    is_one_each &= grouped or type(axis.get_major_formatter()).__name__ != "ScalarFormatter"
    return [
        text if is_one_each or abs(tick - position) < 1e-9 else name
        for (tick, text), position, name in zip(nearest, positions, own)
    ]


def _bar_chart(axes: Any, groups: list[Any]) -> dict[str, Any]:
    lying, elements = groups[0].orientation == "horizontal", []
    axis, names = axes.yaxis if lying else axes.xaxis, _legend_names(axes)
    for index, group in enumerate(filter(len, groups)):
        name = _name(names, [group, group[0]], f"Group {index}")
        middles = [bar.get_bbox().get_points()[:, int(lying)].mean() for bar in group]
        for label, bar in zip(_categories(axis, middles, grouped=len(groups) > 1), group):
            value = bar.get_width() if lying else bar.get_height()
            elements.append({"label": label, "group": name, "value": value})
    return {"type": "bar", **_labels(axes, lying), "elements": elements}


def _slice(names: dict[object, str], wedge: Any) -> dict[str, Any]:
    # Matplotlib may have worked in single precision.
    angle = round(abs(float(wedge.theta2) - float(wedge.theta1)), 3)
    return {"label": _name(names, [wedge], wedge.get_label()), "angle": angle, "radius": wedge.r}


def _boxes(axes: Any, lines: list[Any], lying: bool) -> list[dict[str, Any]]:
    """Finds a box plot's boxes, of which matplotlib keeps only the outlines and the strokes."""
    from matplotlib.patches import PathPatch

    outlines = [each.get_path().vertices for each in axes.patches if isinstance(each, PathPatch)]
    strokes: dict[float, list[Any]] = defaultdict(list)
    outliers: dict[float, list[Any]] = defaultdict(list)
    columns = slice(None, None, -1 if lying else 1)
    for line in lines:
        points = line.get_xydata()
        across, along = points[:, columns].T
        if line.get_linestyle() == "None" and len(points):
            outliers[_middle(across)] += list(along)
        elif len(points) == 2:
            strokes[_middle(across)].append((abs(across[1] - across[0]), *along))
        elif len(points) > 4 and (points[0] == points[-1]).all():
            outlines.append(points)
    middles, boxes = [], []
    for outline in outlines:
        # A patch's last vertex only closes it.
        across, along = outline[:-1, columns].T
        middle, low, high = _middle(across), along.min(), along.max()
        ends = [end for width, start, end in strokes[middle] if not width and start in (low, high)]
        # The median is drawn after the whiskers' caps.
        levels = [start for width, start, end in strokes[middle] if width and start == end]
        if len(ends) != 2 or not levels:
            return []
        summary = {"min": min(ends), "first_quartile": low, "median": levels[-1]}
        summary.update(third_quartile=high, max=max(ends), outliers=outliers[middle])
        middles.append(middle)
        boxes.append(summary)
    labels = _categories(axes.yaxis if lying else axes.xaxis, middles)
    return [{"label": label, **box} for label, box in zip(labels, boxes)]


def _middle(values: Any) -> float:
    return round(float(values.min() + values.max()) / 2, 9)
