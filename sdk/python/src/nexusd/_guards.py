import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ._context import Caller, Context, Node, caller_of, node_of
from ._contract import encode, require_async, valid_text
from ._errors import PluginError
from ._pb import plugin_pb2 as pb


@dataclass(frozen=True)
class Call:
    """A call as a guard sees it."""

    tool: str = ""
    """The name that its server or plugin gives the tool."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What the tool would get, or the params of another method. Empty for a stored result that is fetched later."""
    _: KW_ONLY
    caller: Caller = field(default_factory=lambda: Caller("owner"))
    via: str = ""
    """The plugin or built-in tool, such as fleet_call, that makes the call for the caller."""
    method: str = "tools/call"
    """Or "resources/read" or "prompts/get"."""
    listed_as: str = ""
    """The tool's name on /mcp."""
    node: Node | None = None
    server: str = ""
    plugin: str = ""
    read_only: bool = False
    destructive: bool = False
    """What the tool says of itself, as is `read_only`."""
    result: dict[str, Any] = field(default_factory=dict)
    """After the call: the MCP result, or with `protocol_error` the server's JSON-RPC error."""
    protocol_error: bool = False


@dataclass(frozen=True)
class Allow:
    """Lets the call, or its result, pass as it is."""


@dataclass(frozen=True)
class Change:
    """Lets the call pass with other arguments, or after it with another result."""

    replacement: Mapping[str, Any]


@dataclass(frozen=True)
class Refuse:
    """Stops the call, or after it withholds its result. The caller reads the reason."""

    reason: str


@dataclass(frozen=True)
class AskOwner:
    """Holds the call, with other arguments if there is a replacement, until a person has approved it."""

    reason: str
    replacement: Mapping[str, Any] | None = None


Verdict = Allow | Change | Refuse | AskOwner
Hook = Callable[[Context, Call], Awaitable[Verdict]]


class Guard:
    """What `Plugin.guard` returns. Its hooks act as the plugin itself, and one that fails refuses the call."""

    def __init__(self, declared: pb.Guard) -> None:
        self._declared = declared
        self._hooks: dict[str, Hook] = {}

    def before(self, hook: Hook) -> Hook:
        """Decorates the function that sees a call before it is approved or runs."""
        self._add("before", hook)
        self._declared.before = True
        return hook

    def after(self, hook: Hook) -> Hook:
        """Decorates the function that sees a call's result."""
        self._add("after", hook)
        self._declared.after = True
        return hook

    def _add(self, when: str, hook: Hook) -> None:
        if when in self._hooks:  # the first would silently stop guarding
            raise ValueError(f"the guard {self._declared.name} already has a function for {when}")
        self._hooks[when] = require_async(hook)


def call_of(call: pb.GuardedCall) -> Call:
    return Call(
        call.tool,
        json.loads(call.arguments_json or b"{}"),
        caller=caller_of(call.caller),
        via=call.via,
        method=call.method,
        listed_as=call.listed_as,
        node=node_of(call.node) if call.node.ListFields() else None,
        server=call.server,
        plugin=call.plugin,
        read_only=call.read_only,
        destructive=call.destructive,
        result=json.loads(call.result_json or b"{}"),
        protocol_error=call.protocol_error,
    )


def verdict_message(verdict: Verdict) -> pb.Verdict:
    match verdict:
        case Allow():
            return pb.Verdict(decision=pb.Verdict.DECISION_ALLOW)
        case Change(replacement):
            return pb.Verdict(decision=pb.Verdict.DECISION_ALLOW, replacement_json=encode(dict(replacement)))
        case Refuse(reason):
            return pb.Verdict(decision=pb.Verdict.DECISION_REFUSE, reason=valid_text(reason))
        case AskOwner(reason, changed):
            encoded = b"" if changed is None else encode(dict(changed))
            return pb.Verdict(
                decision=pb.Verdict.DECISION_ASK_OWNER, reason=valid_text(reason), replacement_json=encoded
            )
    raise PluginError("INVALID_RESULT", "A guard must return Allow(), Change(...), Refuse(...) or AskOwner(...).")
