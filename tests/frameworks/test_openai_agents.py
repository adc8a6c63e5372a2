"""The OpenAI Agents SDK's unmodified E2B client against a real stack.

The steps and their checks are in `programs/openai_agents_steps.py`.
"""

from pathlib import Path

import pytest

from tests.e2b.sdk_process import e2b_variables
from tests.frameworks.environment import Environment

pytestmark = pytest.mark.slow
STEPS = Path(__file__).with_name("programs") / "openai_agents_steps.py"


@pytest.mark.parametrize(
    "scenario",
    [
        "a_workspace_is_made_used_saved_and_restored",
        "a_sandbox_pauses_on_exit_and_resumes_with_its_memory",
    ],
)
def test_that(stack, tmp_path, scenario):
    Environment("openai-agents", tmp_path, e2b_variables(stack)).run("python", STEPS, scenario)
