import pytest

from tests.sdk.conftest import bare_environment, cli, on_stack  # noqa: F401


@pytest.fixture(scope="module")
def box(client):
    with client.create(env={"GREETING": "hello"}) as created:
        yield created


@pytest.fixture
def shell(box, request):
    """A shell of its own, with some state that `assert_kept` looks for."""
    shell = box.shell(request.node.originalname[:60])
    assert shell.run("cd /tmp; export A=1; B='x y'; f() { echo f$1; }").exit_code == 0
    yield shell
    shell.delete()
