"""The `interpreter` template, with Debian's ipykernel, pandas and matplotlib."""

import pytest

from tests.sdk.test_real_docs import examples

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
DRAW = "import random, ssl, numpy; [random.random(), numpy.random.rand(), ssl.RAND_bytes(8).hex()]"


@pytest.fixture(scope="module")
def box(client):
    with client.create("interpreter", allow=[], env={"GREETING": "hello"}) as created:
        yield created


def draw(box):
    return box.run_code(DRAW).results[0]["application/json"]


def test_the_kernel_is_warm_and_blank_and_has_the_sandboxs_variables(box):
    run = box.run_code(
        "import os, sys; 'pandas' in sys.modules, 'table' in dir(), os.getenv('GREETING')"
    )
    assert (run.text, run.execution_count) == ("(True, False, 'hello')", 1)
    assert list(box.changes()) == []


def test_a_table_and_a_chart_come_by_mime_type(on_stack, cli, box, tmp_path):
    run = box.run_code(
        "import numpy, pandas\n"
        "table = pandas.DataFrame({'n': numpy.arange(10**6)})\n"
        "table.n.plot.hist(); table.describe()"
    )
    table, chart = run.results
    assert "<table" in table["text/html"]
    assert "1000000" in run.text
    assert chart["image/png"].startswith(b"\x89PNG")
    cli.ok("run-code", box.id, "--save", "charts", "table.n.plot.hist();")
    assert (tmp_path / "charts/result-1.png").read_bytes() == chart["image/png"]


@pytest.mark.parametrize(
    "wait", ["while True: pass", "import os; os.system('sleep 999')", "!sleep 999"]
)
def test_a_timeout_interrupts_the_cell_and_keeps_the_state(box, wait):
    run = box.run_code(f"kept = {wait!r}\n{wait}", timeout=3)
    assert (run.error.name, run.state_lost) == ("TimeoutError", False)
    assert box.run_code("kept").text == repr(wait)
    assert box.run("pgrep -f 'sleep 99[9]'").exit_code == 1


def test_a_package_that_a_cell_installs_can_be_imported_at_once(box):
    code = (
        "import site; folder = site.getusersitepackages()\n"
        "!mkdir -p {folder} && echo value = 5 > {folder}/installed.py\n"
        "import installed; installed.value"
    )
    assert box.run_code(code).text == "5"


def test_state_survives_a_suspend_and_forks_copy_all_but_unseeded_randomness(client, box):
    with client.create("interpreter") as first, client.create("interpreter") as second:
        assert len({*draw(first), *draw(second)}) == 6
    box.run_code("x = 42")
    box.suspend()
    assert box.run_code("x").text == "42"
    children = box.fork(2)
    box.run_code("import random, numpy; random.seed(1); numpy.random.seed(1)")
    children += box.fork()
    try:
        one, two, seeded = children
        assert one.run_code("x += 1; x").text == two.run_code("x + 1").text == "43"
        assert len({*draw(one), *draw(two)}) == 6
        assert draw(seeded)[:2] == draw(box)[:2]
    finally:
        for child in children:
            child.delete()


def test_a_kernel_that_runs_out_of_memory_is_an_error_and_the_next_cell_gets_a_new_one(client):
    with client.create("interpreter") as box:
        run = box.run_code("x = [b'x' * 2**28 for _ in range(99)]")
        assert (run.error.name, run.outcome) == ("DeadKernel", "out_of_memory")
        assert "ran out of memory" in run.error.value
        assert box.run_code("x", timeout=5).error.name == "NameError"


def test_a_variable_that_python_reads_as_it_starts_gets_a_new_kernel(client):
    with client.create("interpreter", env={"PYTHONPATH": "/opt/mine"}) as box:
        assert box.run_code("import sys; '/opt/mine' in sys.path").text == "True"


def test_it_works_offline(client):
    with client.create("interpreter", offline=True) as box:
        assert box.run_code("import numpy; int(numpy.arange(4).sum())").text == "6"


def test_the_manuals_examples_run(on_stack):
    exec(examples("cells.md", "python"), {})
