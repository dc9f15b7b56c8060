"""A small stdio server on FastMCP."""

from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from fastmcp.utilities.types import Image

server = FastMCP("small")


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


server.run(show_banner=False)
