"""The tables and charts of `code-interpreter-v1`, from the newest pandas and matplotlib."""

import json

import pytest

from sandmesh_guest.agent.repls.kernel import PythonKernel
from sandmesh_guest.kernels import RESULTS_VARIABLE
from tests.cells.local_kernel import local_kernel
from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    python = ROOT / ".tools" / "frameworks" / "charts" / "bin" / "python"
    home = tmp_path_factory.mktemp("home")
    with local_kernel(PythonKernel, python, home, {RESULTS_VARIABLE: "e2b"}) as kernel:
        assert (
            kernel.run("import numpy as np, pandas as pd, matplotlib.pyplot as plt").error is None
        )
        yield kernel.run


@pytest.fixture
def chart(run):
    def draw(code):
        ran = run(f"{code};")
        assert ran.error is None, ran.error
        (result,) = ran.results
        assert result["image/png"].startswith(b"\x89PNG")
        return json.loads(result.get("e2b/chart", "null"))

    return draw


def test_a_table_comes_by_column_and_a_dict_may_hold_arrays(run):
    columns = "{'n': [1.5, None], 2: pd.to_datetime(['2026-01-02', None]), 'o': [range(2), 'x']}"
    assert json.loads(run(f"pd.DataFrame({columns})").results[0]["e2b/data"]) == {
        "n": [1.5, None],
        "2": ["2026-01-02T00:00:00", None],
        "o": ["range(0, 2)", "x"],
    }
    assert run("{1: np.arange(2)}").results[0]["application/json"] == {"1": [0, 1]}
    assert "..." not in run("list(range(2000))").text
    assert "e2b/data" not in run("pd.DataFrame(np.zeros((600_000, 1)))").results[0]


@pytest.mark.parametrize("kind", ["bar", "barh"])
def test_grouped_bars_keep_their_labels_even_if_all_are_equal(chart, kind):
    drawn = chart(f"pd.DataFrame({{'p': [3, 3], 'q': [1, 2]}}, index=[*'ab']).plot.{kind}()")
    assert [tuple(bar.values()) for bar in drawn["elements"]] == [
        ("a", "p", 3),
        ("b", "p", 3),
        ("a", "q", 1),
        ("b", "q", 2),
    ]


@pytest.mark.parametrize("options", ["", "patch_artist=True, orientation='horizontal'"])
def test_a_box_plot_gives_its_five_numbers_and_all_its_outliers(chart, options):
    values = "[[-50, 1, 2, 3, 4, 5, 60], [7, 7, 7]]"
    drawn = chart(f"plt.boxplot({values}, tick_labels=[*'ab'], {options})")
    assert [list(box.values()) for box in drawn["elements"]] == [
        ["a", 1, 1.5, 3, 4.5, 5, [-50, 60]],
        ["b", 7, 7, 7, 7, 7, []],
    ]


def test_a_series_in_time_gives_dates_and_leaves_out_a_marked_level(chart):
    days = "pd.date_range('2026-01-01', periods=3)"
    drawn = chart(f"pd.Series([1, None, 3], {days}).plot(ylabel='Mass [kg]').axhline(2)")
    assert (drawn["type"], drawn["x_scale"], drawn["y_unit"]) == ("line", "datetime", "kg")
    (line,) = drawn["elements"]
    assert line["points"] == [
        [f"2026-01-0{day}T00:00:00", y] for day, y in [(1, 1), (2, None), (3, 3)]
    ]
    assert drawn["x_ticks"][0] == "2026-01-01T00:00:00"


@pytest.mark.parametrize(
    ("code", "labels"),
    [
        ("plt.bar(range(2020, 2023), 1); plt.xticks([2020, 2022])", ["2020", "2021", "2022"]),
        ("plt.subplots(2, sharex=True)[1][0].bar([*'ab'], 1)", ["a", "b"]),
        ("plt.errorbar([1, 2, 3], [1, 2, 3], 1, capsize=2)", ["Line 0"]),
        ("plt.plot([1], 'r', [2], 'b'); plt.legend(plt.plot([], 'b', [], 'r'), 'BR')", ["R", "B"]),
        ("plt.plot([1], 'k', label='fit'); plt.plot([2], 'k--'); plt.legend()", ["fit", "Line 1"]),
        ("plt.plot([1], 'r'); plt.plot([], 'r', label='R'); plt.legend()", ["R"]),
        ("plt.bar(6.8, 1, 0.4); plt.bar(7.2, 1, 0.4); plt.xticks([7])", ["7", "7"]),
        ("plt.bar([1, 4, 9], 1); plt.xticks([0, 5, 10])", ["1", "4", "9"]),
        ("pd.DataFrame({'p': [3, 3], 'q': [1, 2]}).plot.bar()", ["0", "1", "0", "1"]),
        ("plt.pie([1, 2]); plt.legend([*'pq'])", ["p", "q"]),
        ("plt.axes(projection='3d').plot([1], [2], [3])", []),
    ],
)
def test_no_element_gets_the_name_or_the_data_of_another(chart, code, labels):
    assert [each["label"] for each in chart(code)["elements"]] == labels


def test_several_axes_make_a_superchart_without_the_colour_bar(chart):
    drawn = chart(
        "figure, (a, b, c) = plt.subplots(3); a.pie([1, 3], labels=[*'xy']); c.imshow([[1]])\n"
        "figure.colorbar(b.scatter([1], [2], c=[0]))"
    )
    pie, scatter, image = drawn["elements"]
    assert [(each["label"], each["angle"]) for each in pie["elements"]] == [("x", 90), ("y", 270)]
    assert (scatter["elements"][0]["points"], image["type"]) == ([[1, 2]], "unknown")


def test_a_figure_that_is_saved_is_shown(run):
    (result,) = run("plt.plot([1]); plt.savefig('a.png'); plt.close()").results
    assert result["image/png"].startswith(b"\x89PNG")


def test_an_errors_value_may_be_as_large_as_an_image(run):
    assert run("raise Exception('x' * 2_000_000)").error.value == "x" * 2_000_000
