import json
from dataclasses import dataclass, field
from typing import Any, Self

from ._contract import encode


@dataclass(frozen=True)
class Result:
    """An MCP tool result. Return one from a tool for images, several blocks, or `is_error`."""

    content: list[dict[str, Any]] = field(default_factory=list)
    structured: Any = None
    is_error: bool = False
    meta: dict[str, Any] | None = None

    @classmethod
    def from_text(cls, text: str, *, structured: Any = None, is_error: bool = False) -> Self:
        return cls([{"type": "text", "text": text}], structured, is_error)

    @property
    def text(self) -> str:
        """The text blocks, one to a line."""
        return "\n".join(block["text"] for block in self.content if block.get("type") == "text")


def encode_result(result: Result) -> bytes:
    optional = {"structuredContent": result.structured, "isError": result.is_error or None, "_meta": result.meta}
    return encode({"content": result.content} | {name: value for name, value in optional.items() if value is not None})


def decode_result(encoded: bytes) -> Result:
    members = json.loads(encoded)
    return Result(
        members.get("content") or [],
        members.get("structuredContent"),
        bool(members.get("isError")),
        members.get("_meta"),
    )
