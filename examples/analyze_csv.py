"""A data assistant: uploads a CSV, totals one column by another, and gets a table and a chart.

python examples/analyze_csv.py examples/sales.csv region revenue
"""

import argparse
import sys
from pathlib import Path

from sandmesh import Client, Execution, Sandbox

# The cells that a model might write. The user's words reach them as variables, never as code.
LOAD = """
import os
import pandas as pd

by, amount, decimal = (os.environ[name].lower() for name in ("BY", "AMOUNT", "DECIMAL"))
with open("data.csv", encoding="utf-8-sig") as file:
    separator = max(",;\\t|", key=file.readline().count)
rows = pd.read_csv("data.csv", sep=separator, dtype=str, na_filter=False, header=None)
data = rows[1:].set_axis(rows.iloc[0].str.strip().str.lower(), axis="columns")
if any(list(data).count(name) != 1 for name in (by, amount)):
    raise ValueError(f"the first line must name {by!r} and {amount!r} once; it has {list(data)}")
data = data[(data != "").any(axis="columns")]
if data.empty:
    raise ValueError("the file has no rows below its first")
texts = data[amount].str.strip()
wrong = texts[~texts.str.fullmatch(rf"[-+]?[0-9]*[{decimal}]?[0-9]+([eE][-+]?[0-9]+)?")]
if len(wrong):
    raise ValueError(f"row {wrong.index[0] + 1}: {wrong.iloc[0]!r} is not like 1234{decimal}5")
values = texts.str.replace(decimal, ".").astype(float)
"""
TABLE = """
groups = data[by].str.normalize("NFKC").str.strip()
table = values.groupby(groups).agg(rows="size", total="sum")
table = table.sort_values("total", ascending=False)
pd.set_option("display.float_format", "{:.2f}".format)
table
"""
CHART = """
import matplotlib.pyplot as plt

plt.rcParams["text.parse_math"] = False
table["total"].head(20).plot.barh(xlabel=amount).invert_yaxis()
plt.show()
"""


def run(box: Sandbox, code: str, **variables: str) -> Execution:
    cell = box.run_code(code, env=variables, timeout=300)
    if cell.error:
        sys.exit(f"{cell.error.name}: {cell.error.value}")
    return cell


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path, help="in UTF-8, with the columns' names first")
    parser.add_argument("by", help="the column to group by")
    parser.add_argument("amount", help="the column to total")
    parser.add_argument("--decimal", choices=[".", ","], default=".")
    parser.add_argument("--chart", type=Path, default=Path("chart.png"))
    options = parser.parse_args()

    with Client() as client, client.create("interpreter", allow=[]) as box:
        box.files.upload(options.csv, "data.csv")
        run(box, LOAD, BY=options.by, AMOUNT=options.amount, DECIMAL=options.decimal)
        print(run(box, TABLE).text)
        (chart,) = (each["image/png"] for each in run(box, CHART).results if "image/png" in each)
    options.chart.write_bytes(chart)
    print(f"The chart is in {options.chart}")


if __name__ == "__main__":
    main()
