"""The OpenAI Agents SDK's unmodified E2B client against a real stack.

The steps and their checks are in `programs/openai_agents_steps.py`.
"""

from pathlib import Path

import pytest

from sandmesh_checks.harness.stack import start_stack
from tests.e2b.sdk_process import e2b_variables
from tests.frameworks.environment import Environment

pytestmark = pytest.mark.slow
STEPS = Path(__file__).with_name("programs") / "openai_agents_steps.py"


@pytest.mark.parametrize(
    "scenario",
    [
        "a_workspace_is_made_used_saved_and_restored",
        "a_sandbox_pauses_on_exit_and_resumes_with_its_memory",
        "an_exposed_port_names_the_setting_that_it_needs",
    ],
)
def test_that(stack, tmp_path, scenario):
    Environment("openai-agents", tmp_path, e2b_variables(stack)).run("python", STEPS, scenario)


@pytest.mark.timeout(600)
def test_an_exposed_port_answers_anyone_once_the_operator_consents(tmp_path):
    with start_stack({"SANDMESH_E2B_PUBLIC_PORTS": "true"}) as stack:
        assert stack.cli("template", "prepare", "code-interpreter-v1", timeout=280).returncode == 0
        environment = Environment("openai-agents", tmp_path, e2b_variables(stack, urls=False))
        for sandbox_type in ("e2b", "e2b_code_interpreter"):
            environment.run("python", STEPS, "an_exposed_port_answers", sandbox_type)
