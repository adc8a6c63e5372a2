"""Pydantic AI's conformance suite on its own E2B backend, run in that framework's environment."""

import pytest
from pydantic_ai.workspaces import Workspace, conformance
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
    def backend(self, shared, request):
        # This backend has no `realpath`. Agents get the one of `Workspace`, which runs a command.
        return Workspace(shared) if "native_realpath" in request.node.name else shared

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
