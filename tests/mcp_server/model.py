"""Stands where a model would, on the official client."""

import json
import sys

COMMAND = [sys.executable, "-m", "sandmesh", "mcp"]


class Model:
    def __init__(self, session):
        self.session = session
        self.images = []

    async def __call__(self, tool, **arguments):
        result = await self.session.call_tool(tool, arguments)
        assert not result.is_error, result.content
        answer, self.images = json.loads(result.content[0].text), result.content[1:]
        assert result.structured_content == (None if self.images else answer)
        return answer

    async def settled(self, tool, **arguments):
        """Goes on waiting for as long as the call runs."""
        answer = await self(tool, **arguments)
        while answer.get("outcome") == "running":
            answer = await self("wait_call", call_id=answer["call_id"])
        return answer

    async def refused(self, tool, **arguments):
        result = await self.session.call_tool(tool, arguments)
        assert result.is_error, result.content
        return result.content[0].text

    async def create(self):
        return (await self.settled("create_sandbox"))["sandbox_id"]

    async def run(self, box, command, **options):
        return await self("run_command", sandbox_id=box, command=command, **options)

    async def pages(self, tool, offset=0, **arguments):
        pages = []
        while offset is not None:
            page = await self(tool, offset=offset, **arguments)
            pages.append(page["content"])
            offset = page.get("next_offset")
        return pages
