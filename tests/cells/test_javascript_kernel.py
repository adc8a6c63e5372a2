"""The JavaScript kernel, on a real Node."""

import pytest

from sandmesh_guest import kernels
from sandmesh_guest.agent.repls.kernel import JavaScriptKernel
from tests.cells.local_kernel import local_kernel
from tests.support.programs import program


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "node_modules/mine").mkdir(parents=True)
    (home / "node_modules/mine/index.js").write_text("exports.value = 5")
    with local_kernel(JavaScriptKernel, program("node"), home) as kernel:
        yield kernel.run


def test_cells_share_variables_and_may_declare_them_again(run):
    assert run("const x = 1").text is None
    assert run("const x = await Promise.resolve(6)").error is None
    assert run("{answer: x * 7}").results[0]["application/json"] == {"answer": 42}
    assert list(run("[new Map([[1, 2]])]").results[0]) == ["text/plain"]
    assert run("10n").text == "10n"


def test_output_is_captured_from_children_and_from_a_promise_that_is_the_value(run):
    ran = run(
        "console.error('a'); require('child_process').execSync('echo b', {stdio: 'inherit'});\n"
        "new Promise((done) => setTimeout(done, 20)).then(() => console.log('c'))"
    )
    assert (ran.stdout, ran.stderr) == ("b\nc\n", "a\n")


def test_imports_work_and_those_in_strings_are_left_alone(run):
    source = "import a from 'b'\nimport('c')"
    ran = run(
        "import path, {\n  sep as s,\n} from 'path'; import * as os from \"node:os\"\n"
        f"// import nothing from 'nowhere'\nconst source = `{source}`;\n"
        "[path.sep, s, os.EOL, (await import('mine')).value, require('mine').value, source]"
    )
    assert ran.results[0]["application/json"] == ["/", "/", "\n", 5, 5, source]


@pytest.mark.parametrize(
    ("code", "name", "value"),
    [
        ("function f() { null.a }\nf()", "TypeError", "Cannot read properties of null"),
        ("await Promise.reject(new RangeError('no'))", "RangeError", "no"),
        ("if (", "SyntaxError", "Unexpected"),
        ("throw 5", "Error", "5"),
    ],
)
def test_an_error_is_structured(run, code, name, value):
    error = run(code).error
    assert error.name == name
    assert value in error.value
    assert "javascript_kernel" not in error.traceback


@pytest.mark.parametrize(
    "wait", ["now(); while (true) {}", "await new Promise(() => setTimeout(now))"]
)
def test_an_interrupt_ends_the_cell_and_keeps_its_variables(run, wait):
    code = f"let y = '{wait}', now = () => console.log('now'); {wait}"
    assert run(code, interrupt_at="now").error.name == "Interrupted"
    run("require('v8').setFlagsFromString('--expose-gc')")
    collect = "require('vm').runInNewContext('gc')()"
    assert run(f"{collect}; y").text == f"'{wait}'"


def test_what_a_timer_throws_does_not_end_the_kernel(run):
    ran = run("setTimeout(() => null.a); await new Promise((done) => setTimeout(done, 20)); 1")
    assert ran.text == "1"
    assert "TypeError" in ran.stderr


def test_a_huge_value_is_cut_with_a_note(run):
    ran = run("['x'.repeat(1e7)]")
    assert len(ran.text) == kernels.MAX_TEXT_BYTES
    assert "application/json was left out" in ran.results[0].note
