"""The tools that run code cells, and interrupt and restart their contexts."""

import asyncio
from collections.abc import Hashable
from typing import Literal

from pydantic import Field

from sandmesh.errors import ProcessStartError
from sandmesh.mcp import displays, text
from sandmesh.mcp.calls import Answer, Call, with_notes
from sandmesh.mcp.tools.base import Context, SandboxId, Tool, Work
from sandmesh.mcp.tools.commands import Timed, output, with_denials

# The errors for a template that has no kernel name this one.
_TEMPLATE = "`interpreter`"
_NO_KERNEL = (
    "Only the operator can choose the template, with `sandmesh mcp --template interpreter`."
    " Until then, use run_command."
)


class RunCode(Timed):
    """Run a cell of code, as in a Jupyter notebook: variables and imports last for later cells.
    Gives what it printed, the value of its last expression, tables as text, charts as images, and
    an error with its traceback. A timeout interrupts the cell and keeps the variables. Cells of
    one context run in turn."""

    name = "run_code"

    code: str = Field(min_length=1)
    language: Literal["python", "bash", "javascript", "typescript"] | None = Field(
        None, description="By default the context's, or else python."
    )
    context: str | None = Field(
        None, description="A name, for a separate set of variables. By default, the language's."
    )

    def queue(self) -> Hashable:
        return self.sandbox_id, "context", self.context or self.language or "python"

    async def call(self, context: Context, call: Call) -> Answer:
        excerpt = text.Excerpt(context.output_bytes)

        def printed(piece: str) -> None:
            excerpt.add(excerpt.size, data := piece.encode())
            call.log(data)

        call.so_far = lambda: {
            "output": text.render(b"\n[...]\n".join(filter(None, excerpt.parts())))
        }
        try:
            run = await context.sandboxes.get(self.sandbox_id).run_code(
                self.code,
                context=self.context,
                language=self.language,
                timeout=self.timeout(context),
                on_stdout=printed,
                on_stderr=printed,
                max_output_bytes=0,
            )
        except ProcessStartError as error:
            advice = f". {_NO_KERNEL}" if _TEMPLATE in error.message else ""
            raise ProcessStartError(f"{error.message}{advice}") from None
        # In a thread, since checking a large image takes a while.
        results, call.images = await asyncio.to_thread(
            displays.describe, run.results, context.output_bytes
        )
        answer: Answer = {"outcome": run.outcome, "process_id": run.process_id, "results": results}
        answer |= output(excerpt)
        if run.error:
            answer["error"] = {
                "name": text.quoted(run.error.name),
                "value": text.quoted(run.error.value),
                "traceback": text.quoted(run.error.traceback, context.output_bytes),
            }
            answer = with_denials(answer, run.denials)
            if run.state_lost and _TEMPLATE in run.error.value:
                return with_notes(answer, _NO_KERNEL)
        return with_notes(answer, "The variables are gone: the kernel has ended." * run.state_lost)


class InterruptContext(Work):
    """Interrupt the cell that is running in a context, as Ctrl-C would. The variables are kept."""

    name = "interrupt_context"
    destructive = True

    sandbox_id: SandboxId
    context: str = Field("python", min_length=1, description="Its name, or a language's.")

    async def call(self, context: Context, call: Call) -> Answer:
        await context.sandboxes.get(self.sandbox_id).contexts.interrupt(self.context)
        return {"interrupted": self.context}


class RestartContext(InterruptContext):
    """Give a context a new kernel. Its variables are lost, and its running cell and what its cells
    started are ended. Files are kept."""

    name = "restart_context"

    async def call(self, context: Context, call: Call) -> Answer:
        await context.sandboxes.get(self.sandbox_id).contexts.restart(self.context)
        return {"restarted": self.context}


TOOLS: tuple[type[Tool], ...] = (RunCode, InterruptContext, RestartContext)
