"""Cells and contexts through `e2b-code-interpreter`, in the languages that `base` has."""

import threading

from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox


def failure(kind, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        return str(error)
    raise AssertionError(f"nothing raised {kind.__name__}")


with Sandbox.create("base", envs={"A": "of the sandbox"}) as box:
    printed = []
    ran = box.run_code("console.log('é'); x = {a: [1]}", "js", on_stdout=printed.append)
    assert [each.line for each in printed] == ran.logs.stdout == ["é\n"], ran
    assert (ran.results[0].json, ran.execution_count) == ({"a": [1]}, 1), ran
    assert box.run_code("process.env.A", "js", envs={"A": "of the cell"}).text == "of the cell"
    assert box.run_code("echo $A", "bash").logs.stdout == ["of the sandbox\n"]
    assert box.run_code("x.b.c", "js").error.name == "TypeError"
    assert "ipykernel" in box.run_code("1").error.value
    assert "does not support cells in 'r'" in failure(SandboxException, box.run_code, "1", "r")

    failure(TimeoutException, box.run_code, "for (;;);", "js", timeout=1)
    assert box.run_code("x.a[0]", "js", timeout=30).text == "1"

    context = box.create_code_context("/tmp", "bash")
    listed = box.list_code_contexts()
    assert [each.language for each in listed] == ["python", "javascript", "bash", "bash"], listed
    assert (listed[0].cwd, listed[-1].cwd, listed[-1].id) == ("/home/user", "/tmp", context.id)
    assert box.run_code("y=1; pwd", context=context).logs.stdout == ["/tmp\n"]
    box.restart_code_context(context)
    assert box.run_code("echo ${y-gone}", context=context).logs.stdout == ["gone\n"]
    box.remove_code_context(context)
    failure(NotFoundException, box.run_code, "true", context=context)

    kill = threading.Thread(target=box.kill)
    code = "echo began; sleep 100"
    said = failure(TimeoutException, box.run_code, code, "bash", on_stdout=lambda _: kill.start())
    assert "was killed" in said, said
    kill.join()
print("passed")
