"""`e2b-code-interpreter`, unmodified, with `E2B_DOMAIN` and neither URL variable."""

import json

import pytest

from sandmesh.v1.cells_pb2 import CellEvent
from sandmesh_gateway.e2b.cell_output import lines_of
from tests.e2b.sdk_process import e2b_variables, run_program


def test_the_python_package_runs_cells_and_manages_contexts(stack):
    run_program(e2b_variables(stack, urls=False), "cells.py")


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_the_npm_package_gets_tables_and_charts_from_the_default_template(stack):
    assert stack.cli("template", "prepare", "code-interpreter-v1", timeout=280).returncode == 0
    boots = stack.log("worker").count("booting a template")

    run_program(e2b_variables(stack, urls=False), "notebook.cjs")

    assert stack.log("worker").count("booting a template") == boots > 0


def test_a_result_is_one_line_whatever_the_guest_put_in_it():
    text = {"text/plain": "'a\n\u2028'", "application/json": '[NaN]}, "type": "error"'}
    binary = {"image/png": b"\x89", "e2b/data": b'{"a": [NaN]}', "e2b/chart": b"[" * 10**5}
    event = CellEvent(display={"text": text | {"text/csv": "1"}, "binary": binary, "note": "cut"})

    (line,) = lines_of(event).decode().splitlines()

    left_out = (
        f"{mime} was left out: it is not JSON" for mime in ("application/json", "e2b/chart")
    )
    note = "; ".join(["cut", *left_out])
    assert json.loads(line) == {
        "type": "result",
        "text": "a\n\u2028",
        "png": "iQ==",
        "data": {"a": [None]},
        "is_main_result": False,
        "extra": {"text/csv": "1", "sandmesh/note": note},
    }
