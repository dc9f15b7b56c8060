"""What the modules that speak the plugin contract share."""

import dataclasses
import inspect
import json
import math
from collections import deque
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Protocol, TypeVar

from google.protobuf.message import Message
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

M = TypeVar("M", bound=Message)
F = TypeVar("F")


class Broker(Protocol):
    """The contract's Host service: a gRPC channel, or memory in a test."""

    async def request(self, method: str, message: Message, answer: type[M]) -> M: ...


def encode(value: object) -> bytes:
    """Returns JSON that the broker accepts: UTF-8, with no NaN."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=to_jsonable_python)
    return valid_text(text).encode()


def valid_text(text: str) -> str:
    """Replaces lone surrogates, as in a file name that is not UTF-8, which a message cannot carry."""
    if text.isascii():
        return text
    # With U+FFFD, as Go does. UTF-8's own replacement is "?", which in a path would be a wildcard.
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "replace")


def leaves(value: object) -> Iterator[object]:
    """Yields what nested containers, models and dataclasses hold. The value must have no cycle."""
    if isinstance(value, BaseModel):
        declared = type(value).model_fields
        value = [member for name, member in value if name not in declared or not declared[name].exclude]
    elif dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        for member in value.values() if isinstance(value, dict) else value:
            yield from leaves(member)
    else:
        yield value


def all_finite(value: object) -> bool:
    """JSON has no NaN or infinity. Pydantic would write null for them, and reads 1e999 as infinity."""
    return all(math.isfinite(leaf) for leaf in leaves(value) if isinstance(leaf, float))


def matches(pattern: str, name: str) -> bool:
    """Matches as the broker does, which negates a class with ^."""
    return fnmatchcase(name, pattern.replace("[^", "[!"))


def require_async(handler: F) -> F:
    is_async = bool(inspect.iscoroutinefunction(handler))
    if not is_async:
        raise TypeError(f'{handler!r} must be defined with "async def"; only a tool may be a plain function')
    return handler
