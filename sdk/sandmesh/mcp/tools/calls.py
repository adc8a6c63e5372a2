"""The tools for calls that outlast their request."""

from pydantic import Field

from sandmesh.mcp.calls import Answer, Call, Reply, ReportProgress
from sandmesh.mcp.tools.base import Context, Tool


class WaitCall(Tool):
    """Wait for a call that answered with the outcome "running", or that timed out on your side.
    Gives that call's own answer, or "running" again with the output so far."""

    name = "wait_call"
    read_only = True

    call_id: str = Field(description="From that answer, or from list_calls.")

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        return await context.calls.wait(context.calls.get(self.call_id), report)


class StopCall(WaitCall):
    """Stop a call that is running, and give its output so far. A command is killed with its
    children. A shell keeps its state, and a cell is interrupted."""

    name = "stop_call"
    read_only = False
    destructive = True

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        context.calls.get(self.call_id).stop()
        return await super().respond(context, report)


class ListCalls(Tool):
    """List your calls that are running, and those whose answer you have not had. A call that
    timed out or was cancelled goes on, so look here before you repeat one."""

    name = "list_calls"
    read_only = True

    async def respond(self, context: Context, report: ReportProgress) -> Reply:
        return Reply({"calls": [*map(summary, context.calls.unanswered())]})


def summary(call: Call) -> Answer:
    return {"call_id": call.id, **call.description, "running": not call.task.done()}


TOOLS: tuple[type[Tool], ...] = (WaitCall, StopCall, ListCalls)
