"""A small server on the Python SDK 1.9.3: over stateless HTTP if it is given a port, and otherwise over stdio.

A request whose method this SDK does not know, such as server/discover, breaks the server for all of its clients.
"""

import sys

from mcp.server.fastmcp import FastMCP, Image
from mcp.server.fastmcp.exceptions import ToolError

server = FastMCP("small", host="127.0.0.1", stateless_http=True)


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
    server.settings.port = int(sys.argv[1])
    server.run("streamable-http")
else:
    server.run()
