"""The Python kernel on the newest ipykernel. `test_interpreter.py` runs it on Debian's."""

import base64
import sys

import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_guest import kernels
from sandmesh_guest.agent.repls.kernel import PythonKernel
from tests.cells.local_kernel import local_kernel


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("home")
    # It must not shadow what the kernel itself imports.
    (folder / "random.py").write_text("raise SystemExit")
    return folder


@pytest.fixture(scope="module")
def run(home):
    with local_kernel(PythonKernel, sys.executable, home) as kernel:
        yield kernel.run


def test_cells_share_variables_on_a_real_ipykernel(run):
    first = run("x = 6 * 7")
    assert (first.text, first.results, first.error) == (None, [], None)
    assert run("x").text == "42"
    assert run("x;").text is None
    assert run("type(get_ipython().kernel)").text == "ipykernel.ipkernel.IPythonKernel"
    assert run("").execution_count == first.execution_count + 4


def test_all_that_is_written_is_captured_in_order(run):
    ran = run(
        "import ctypes, os, sys\n"
        "print('a'); os.system('echo b'); print('é', end='', file=sys.stderr)\n"
        "os.write(1, b'\\xff'); ctypes.CDLL(None).printf(b'c');"
    )
    assert (ran.stdout, ran.stderr) == ("a\nb\n\ufffdc", "é")


def test_results_come_by_mime_type_and_only_the_value_is_the_text(run):
    png = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
    ran = run(
        "from IPython.display import HTML, JSON, Image\n"
        f"display(HTML('<b>é</b>'), Image({png!r}), JSON({{'a': [1]}}))\n"
        f"display({{'image/jpeg': {base64.b64encode(png).decode()!r}}}, raw=True)\n"
        "{'b': None}"
    )
    html, image, json, raw, value = ran.results
    assert (html["text/html"], image["image/png"], raw["image/jpeg"]) == ("<b>é</b>", png, png)
    assert json["application/json"] == {"a": [1]}
    assert value == {"application/json": {"b": None}, "text/plain": "{'b': None}"}
    assert ran.text == "{'b': None}"
    assert list(run("[object(), float('nan')]").results[0]) == ["text/plain"]


@pytest.mark.parametrize(
    ("code", "name", "in_traceback"),
    [
        ("def f():\n    1 / 0\nf()", "ZeroDivisionError", "line 2 in f"),
        ("if", "SyntaxError", "invalid syntax"),
        ("input()", "EOFError", "input()"),
        ("exit()", "SystemExit", "SystemExit"),
        ("%no_such_magic", "UsageError", ""),
    ],
)
def test_an_error_is_structured_and_costs_no_state(run, code, name, in_traceback):
    run("kept = 1")
    error = run(code).error
    assert error.name == name
    assert in_traceback in error.traceback
    assert "\x1b" not in error.traceback
    assert run("kept").text == "1"


@pytest.mark.parametrize(
    "wait",
    [
        "now(); time.sleep(999)",
        "now()\nwhile True: pass",
        "!echo now; sleep 999",
        "asyncio.get_running_loop().call_later(0.05, now); await asyncio.sleep(999)",
    ],
)
def test_an_interrupt_ends_the_whole_cell_and_keeps_its_variables(run, wait):
    run("import asyncio, threading, time; now = lambda: print('now')")
    run("threading.Thread(target=time.sleep, args=[999], daemon=True).start()")
    ran = run(f"y = {wait!r}\n{wait}\ny = 'went on'", interrupt_at="now")
    assert ran.error.name == "KeyboardInterrupt"
    assert run("await asyncio.sleep(0); len(asyncio.all_tasks())").text == "1"
    assert run("y").text == repr(wait)


def test_an_error_in_showing_a_value_is_printed(run):
    ran = run("class A:\n    def _repr_html_(self): raise OSError('no table')\nA()")
    assert (ran.error, list(ran.results[0])) == (None, ["text/plain"])
    assert "OSError: no table" in ran.stderr


def test_a_huge_result_is_cut_with_a_note(run):
    ran = run("display({'text/plain': 'é' * 10**6, 'text/html': 'x' * 10**7}, raw=True)")
    (result,) = ran.results
    assert result["text/plain"] == "é" * (kernels.MAX_TEXT_BYTES // 2)
    assert "text/html was left out: 10,000,000 bytes" in result.note
    assert ran.truncated
    error = run("raise ValueError('x' * 10**6 + 'end')").error
    assert len(error.traceback) <= kernels.MAX_TEXT_BYTES
    assert error.value.endswith("end")


def test_the_value_follows_any_number_of_displays(run):
    ran = run("for n in range(1000): display(n)\n'last'")
    assert len(ran.results) == kernels.MAX_DISPLAYS + 3
    assert ran.text == "'last'"
    assert ran.results[-2].note == "743 results were left out here"
    assert ran.results[-1]["text/plain"] == "999"


def test_a_cells_own_variables_last_for_that_cell_alone(run):
    code = "import os; os.environ.get('A'), os.environ.get('B')"
    assert run(code, changes={"A": "1"}, env={"A": "2", "B": "3"}).text == "('2', '3')"
    assert run(code).text == "('1', None)"


def test_a_thread_may_display_after_its_cell_has_ended(run, home):
    run(
        "import os, threading, time\n"
        "def late():\n"
        "    while not os.path.exists('go'): time.sleep(0.01)\n"
        "    display(1); os.rename('go', 'went')\n"
        "threading.Thread(target=late).start()"
    )
    (home / "go").touch()
    wait_until((home / "went").exists)


def test_a_forked_child_does_not_answer_for_the_kernel(run):
    assert run("import os\nif child := os.fork(): os.waitpid(child, 0)\n1").text == "1"
    assert run("2").text == "2"


def test_a_module_that_a_cell_writes_can_be_imported(run, home):
    run("%%writefile helper.py\nvalue = 5")
    assert run("import helper; helper.value").text == "5"
    assert not (home / ".ipython").exists()


def test_another_sandbox_gets_new_random_numbers_unless_a_cell_chose_the_seed(run):
    same = "random.getstate() == state"
    run("import random; state = random.getstate()")
    assert run(same).text == "True"
    assert run(same, sandbox="fork").text == "False"
    run("random.seed(1); state = random.getstate()")
    assert run(same, sandbox="fork").text == "True"


def test_a_warm_up_leaves_neither_variables_nor_its_seed(run):
    run("import random; random.seed(1); left = 1", sandbox="template", warm_up=True)
    ran = run("import random; 'left' in dir(), random.random() == random.Random(1).random()")
    assert (ran.text, ran.execution_count) == ("(False, False)", 1)
