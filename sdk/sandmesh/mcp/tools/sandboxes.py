"""The tools that create, list, fork and delete sandboxes."""

from pydantic import Field

from sandmesh.mcp.calls import Answer, Call, Reply, ReportProgress
from sandmesh.mcp.tools.base import Context, SandboxId, Tool, Work


class CreateSandbox(Work):
    """Create a sandbox: a Linux virtual machine of your own, for running code and commands.
    Its files and processes last until you delete it. Reuse one for related work. What it may
    reach on the network is fixed by the operator."""

    name = "create_sandbox"
    stoppable = True

    def seconds(self) -> None:
        """The first use of a template may build it, and the server gives that a deadline."""

    async def call(self, context: Context, call: Call) -> Answer:
        call.so_far = lambda: {"template_build": call.latest_line} if call.latest_line else {}
        box = await context.sandboxes.create(lambda piece: call.log(piece.encode()))
        policy = box.info.network_policy
        rules = [rule.text for rule in policy.effective_rules if rule.action == "allow"]
        return {
            "sandbox_id": box.id,
            "template": box.info.template,
            "network_allows": ["any public host"] * policy.allow_public + rules,
        }


class ListSandboxes(Tool):
    """List your sandboxes, and your checkpoints, oldest first."""

    name = "list_sandboxes"
    read_only = True

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        checkpoints = [
            {
                "checkpoint_id": each.id,
                "sandbox_id": each.sandbox_id,
                "description": each.description,
            }
            for each in context.checkpoints.items.values()
        ]
        return Reply({"sandbox_ids": [*context.sandboxes.items], "checkpoints": checkpoints})


class ForkSandbox(Work):
    """Copy a sandbox as it is now, with its files, memory and running processes. The copies and
    the original are independent from then on. Use it to try several things from one starting
    point."""

    name = "fork_sandbox"
    stoppable = True

    sandbox_id: SandboxId
    count: int = Field(1, ge=1, description="How many copies.")

    async def call(self, context: Context, call: Call) -> Answer:
        children = await context.sandboxes.fork(self.sandbox_id, self.count)
        return {"sandbox_ids": [child.id for child in children]}


class DeleteSandbox(Work):
    """Delete a sandbox with all of its files and processes, for good. Its forks and checkpoints
    are kept."""

    name = "delete_sandbox"
    destructive = True

    sandbox_id: SandboxId

    async def call(self, context: Context, call: Call) -> Answer:
        await context.sandboxes.delete(self.sandbox_id)
        return {"deleted": self.sandbox_id}


TOOLS: tuple[type[Tool], ...] = (CreateSandbox, ListSandboxes, ForkSandbox, DeleteSandbox)
