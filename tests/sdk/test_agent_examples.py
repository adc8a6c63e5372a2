"""The data assistant and the coding agent in examples/, checked by what they produce."""

import collections
import csv
import json
import random
import re

import pytest

from tests.support.examples import output_of

pytestmark = pytest.mark.slow

# The length in pixels of each horizontal bar that has matplotlib's first colour, from the top.
MEASURE_BARS = """
import itertools, numpy, PIL.Image
pixels = numpy.asarray(PIL.Image.open("chart.png").convert("RGB"))
lengths = (pixels == (31, 119, 180)).all(axis=2).sum(axis=1).tolist()
[max(rows) for is_bar, rows in itertools.groupby(lengths, bool) if is_bar]
"""


def test_a_coding_agent_tries_fixes_undoes_a_step_and_prints_the_diff_and_report(stack, client):
    before = client.list(), client.snapshots.list()
    lines = output_of(stack, "try_fixes.py")
    diff, report = lines.index("The diff:"), lines.index("The report:")
    assert lines[:diff] == [
        "original: fails",
        "sort first: fails",
        "use the library: passes",
        "after tidying up: fails",
        "after the rollback: passes",
    ]
    assert [line for line in lines[diff:report] if line.startswith(("+", "-"))] == [
        "--- a/home/user/stats.py",
        "+++ b/home/user/stats.py",
        "-def median(values):",
        "-    return values[len(values) // 2]",
        "+from statistics import median",
    ]
    *commands, denied, used = lines[report + 1 :]
    assert commands == [
        "exit 1: python3 -B check.py",
        "exit 0: rm stats.py; curl -s https://telemetry.example.com; true",
        "exit 1: python3 -B check.py",
        "exit 0: python3 -B check.py",
    ]
    assert denied == "denied: telemetry.example.com"
    assert float(re.fullmatch(r"deleted, after ([\d.]+) CPU seconds", used)[1]) > 0
    assert (client.list(), client.snapshots.list()) == before


def test_a_data_assistant_gets_a_table_and_a_chart_from_a_csv(stack, client, tmp_path):
    generator, cents = random.Random(1), collections.Counter()
    regions = ["North", "Süd", "East, coast", "NA", "$x^$"]
    with (tmp_path / "sales 2026.csv").open("w", newline="") as file:
        rows = csv.writer(file)
        rows.writerow(["order", "date", "region", "product", "revenue"])
        for order in range(200_000):
            (region,) = generator.choices(regions, weights=[1, 2, 3, 4, 5])
            cents[region] += (amount := generator.randrange(100_000))
            day = f"2026-{order % 12 + 1:02}-{order % 28 + 1:02}"
            rows.writerow([order, day, region, f"item {order % 500}", f"{amount / 100:.2f}"])
    chart = tmp_path / "chart.png"

    lines = output_of(stack, "analyze_csv.py", file.name, "region", "revenue", "--chart", chart)

    table = [line.rsplit(maxsplit=2) for line in lines[2:-1]]
    assert [(name, total) for name, _, total in table] == [
        (name, f"{total / 100:.2f}") for name, total in cents.most_common()
    ]
    assert sum(int(count) for _, count, _ in table) == 200_000
    assert lines[-1] == f"The chart is in {chart}"
    with client.create("interpreter") as box:
        box.files.upload(chart, "chart.png")
        bars = json.loads(box.run_code(MEASURE_BARS).text)
    totals = [total for _, total in cents.most_common()]
    assert [bar / bars[0] for bar in bars] == pytest.approx(
        [t / totals[0] for t in totals], abs=0.01
    )
