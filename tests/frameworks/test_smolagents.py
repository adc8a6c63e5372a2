"""smolagents' unmodified E2B executor."""

from pathlib import Path

import pytest

from tests.e2b.sdk_process import e2b_variables
from tests.frameworks.environment import Environment


@pytest.mark.slow
def test_an_agent_uses_tools_and_variables_recovers_from_an_error_and_answers(
    stack, client, tmp_path
):
    client.templates.prepare("code-interpreter-v1")
    environment = Environment("smolagents", tmp_path, e2b_variables(stack))
    output = environment.run("python", Path(__file__).with_name("programs") / "code_agent.py")
    assert output.endswith("passed\n")
