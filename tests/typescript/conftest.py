import re
import shutil
from pathlib import Path

import pytest

from tests.templates.registry import registry
from tests.typescript import packed

__all__ = ["registry"]


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    """A project with the packed SDK, and the scenarios compiled against its types."""
    folder = tmp_path_factory.mktemp("typescript")
    packed.install(folder)
    sources = [shutil.copy(path, folder) for path in Path(__file__).parent.glob("scenarios/*.ts")]
    packed.compile_typescript(folder, *sources, skipLibCheck=True)
    return folder


@pytest.fixture(scope="session")
def play(project):
    """Runs one file of scenarios. It must have some, all must pass, and Node must end."""

    def play(name, env, node=None):
        arguments = ("--throw-deprecation", "--expose-gc", "--test-reporter=tap", f"{name}.js")
        result = packed.run(node or packed.oldest_node(), *arguments, cwd=project, env=env)
        assert re.search(r"^# pass [1-9]", result.stdout, re.M), result.stdout
        assert "Warning" not in result.stderr
        print(result.stdout)

    return play


def environment_of(stack, box):
    """What `scenarios/stack.ts` reads. The client itself finds the stack by its profile."""
    return stack.env | {
        "TEST_URL": stack.url,
        "TEST_DATA_URL": stack.data_url,
        "TEST_API_KEY": stack.api_key,
        "TEST_ADMIN": stack.admin_name,
        "TEST_PASSWORD": stack.admin_password,
        "TEST_STATUS_FILE": str(stack.settings.run_dir / "status.json"),
        "TEST_SANDBOX": box.id,
    }


@pytest.fixture(scope="module")
def box(client):
    with client.create(env={"GREETING": "hello"}) as made:
        yield made


@pytest.fixture
def on_stack(stack, box):
    yield environment_of(stack, box)
    stack.wait_healthy()
