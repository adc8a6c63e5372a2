"""Pydantic AI's conformance suite on its own E2B backend, run in that framework's environment."""

import pytest
from pydantic_ai.workspaces import conformance
from pydantic_ai_harness.e2b_sandbox import E2BSandboxBackend


async def destroy(backend):
    if backend.ref is not None:
        await (await backend.get_sandbox()).kill()


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def shared():
    made = E2BSandboxBackend()
    yield made
    await destroy(made)


class TestE2B(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    def backend(self, shared):
        return shared

    @pytest.fixture
    async def fresh_backend(self):
        made = []
        yield lambda: made.append(E2BSandboxBackend()) or made[-1]
        for each in made:
            await destroy(each)

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: E2BSandboxBackend(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return destroy

    @pytest.fixture
    def filesystem_honors_shell_permissions(self):
        """The suite's own switch for E2B, whose file calls have root's permissions."""
        return False
