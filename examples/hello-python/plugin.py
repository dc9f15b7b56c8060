"""The smallest Nexusd plugin in Python."""

from nexusd import Plugin

plugin = Plugin("hello")


@plugin.tool(read_only=True)
def hello(name: str) -> str:
    """Greet someone."""
    return f"Hello, {name}!"


if __name__ == "__main__":
    plugin.serve()
