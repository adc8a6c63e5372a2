"""The tools. Each class is one: its docstring and fields are what the model reads."""

from sandmesh.mcp.tools import calls, cells, checkpoints, commands, files, sandboxes
from sandmesh.mcp.tools.base import Context, Tool

__all__ = ["TOOLS", "Context", "Tool"]

TOOLS: dict[str, type[Tool]] = {
    tool.name: tool
    for module in (sandboxes, commands, cells, files, checkpoints, calls)
    for tool in module.TOOLS
}
