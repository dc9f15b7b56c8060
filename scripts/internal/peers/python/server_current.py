"""A small server on the newest Python SDK: over HTTP if it is given a port, and otherwise over stdio."""

import sys

from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("small")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two whole numbers."""
    return a + b


@server.tool()
def picture() -> Image:
    """Return an image."""
    return Image(data=b"GIF89a", format="gif")


@server.tool()
def fail() -> str:
    """Always fail."""
    raise ToolError("out of paper")


@server.prompt()
def greet(name: str) -> str:
    return f"Greet {name}."


@server.resource("note://first")
def note() -> str:
    return "A note."


if len(sys.argv) > 1:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
