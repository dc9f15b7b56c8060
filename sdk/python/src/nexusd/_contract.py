"""What the modules that speak the plugin contract share."""

import inspect
import json
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from google.protobuf.message import Message
from pydantic_core import to_jsonable_python

M = TypeVar("M", bound=Message)
F = TypeVar("F")


class Broker(Protocol):
    """The contract's Host service: a gRPC channel, or memory in a test."""

    async def request(self, method: str, message: Message, answer: type[M]) -> M: ...


def encode(value: object) -> bytes:
    """Returns JSON that the broker accepts: UTF-8, with no NaN."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=to_jsonable_python)
    return text.encode(errors="replace")


def valid_text(text: str) -> str:
    """Replaces lone surrogates, as in a file name that is not UTF-8, which a message cannot carry."""
    return text.encode(errors="replace").decode()


def matches(pattern: str, name: str) -> bool:
    """Matches as the broker does, which negates a class with ^."""
    return fnmatchcase(name, pattern.replace("[^", "[!"))


def require_async(handler: F) -> F:
    is_async = bool(inspect.iscoroutinefunction(handler))
    if not is_async:
        raise TypeError(f'{handler!r} must be defined with "async def"; only a tool may be a plain function')
    return handler
