"""Runs a plugin without a broker."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import asdict
from tempfile import TemporaryDirectory
from typing import Any, Self, TypeVar

from ._context import FIRST_USER, Caller, Node, User
from ._contract import encode, matches
from ._events import Event
from ._guards import Allow, AskOwner, Call, Change, Refuse, Verdict
from ._memory import NAME, TOOL_NAME, MemoryBroker, require
from ._pb import plugin_pb2 as pb
from ._plugin import Plugin
from ._result import Result, decode_result
from ._service import Service

__all__ = ["OWNER", "Host"]

T = TypeVar("T")

OWNER = Caller("owner", "owner", "owner")
"""The first user, an admin, in person. Any caller that names no user acts for them too."""


class Host:
    """A broker in memory, with one plugin, which the `with` statement starts. It runs an event loop of its own.

    `stored` is data of the format `stored_format`, by default the latest. `tools` and `nodes` stand in for the fleet.
    `users` join the first user. A handler's exception reaches the test as it is.
    """

    def __init__(
        self,
        plugin: Plugin,
        *,
        settings: Mapping[str, object] | None = None,
        stored: Mapping[str, bytes] | None = None,
        stored_format: int | None = None,
        tools: Mapping[str, Callable[[dict[str, Any]], Result]] | None = None,
        nodes: Iterable[Node] = (),
        users: Iterable[User] = (),
    ) -> None:
        self._manifest = plugin._manifest
        self._declared_settings = plugin._settings
        self._self = Caller("plugin", "plugin_" + self._manifest.name, self._manifest.name)
        self._broker = MemoryBroker(self._manifest)
        self._broker.tools, self._broker.nodes = dict(tools or {}), list(nodes)
        self._broker.users |= {user.id: user for user in users}
        for key, value in (stored or {}).items():
            self._broker.store(key, value)
        self._format = self._manifest.storage_format if stored_format is None else stored_format
        self._settings: dict[str, object] = {}
        self._settings = self._settings_with(settings or {})
        self._service = Service(plugin, self._broker)
        self._runner = asyncio.Runner()
        self.progress: list[dict[str, Any]] = []
        """What the last call has reported."""

    def __enter__(self) -> Self:
        _check(self._manifest)
        with ExitStack() as stack:
            stack.enter_context(self._runner)
            stack.callback(self._service.close)
            start = pb.StartRequest(
                settings_json=encode(self._settings),
                cache_dir=stack.enter_context(TemporaryDirectory()),
                public_url="https://nexus.example.com",
                stored_format=self._format,
            )
            with self._broker.acting_for(self._self) as caller:
                start.caller.CopyFrom(caller)
                self._runner.run(self._service.start(start))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def stored(self) -> dict[str, bytes]:
        """The plugin's storage, or if it is per-user the first user's."""
        return self.stored_for(FIRST_USER)

    def stored_for(self, user_id: str) -> dict[str, bytes]:
        """One user's storage in a per-user plugin."""
        return {key: entry.value for key, entry in self._broker.spaces[user_id].items()}

    def remove_user(self, user_id: str) -> None:
        """Removes a user, with their storage if the plugin is per-user."""
        del self._broker.users[user_id]
        if self._manifest.per_user:
            self._broker.spaces.pop(user_id, None)

    @property
    def published(self) -> list[Event]:
        """The events that the plugin has published. Its own handlers get only those that the test delivers."""
        return self._broker.published

    @property
    def audited(self) -> list[tuple[str, str]]:
        """Each action and subject that the plugin has audited."""
        return self._broker.audited

    def call(self, tool: str, arguments: Mapping[str, object] | None = None, *, caller: Caller = OWNER) -> Result:
        """Calls one of the plugin's tools. A failure is a `PluginError`."""
        held = ["", *self._broker.describe(caller).permissions]
        usable = [
            declared.name
            for declared in self._manifest.tools
            if declared.permission in held and (declared.access == pb.ACCESS_READS or not caller.read_only)
        ]
        allowed = tool in usable and self._broker.admits(caller)
        require(allowed, "UNKNOWN_TOOL", f'There is no tool named "{tool}" for this caller.')
        self.progress = []

        async def report(params: bytes) -> None:
            self.progress.append(json.loads(params))

        encoded = encode(dict(arguments or {}))
        with self._broker.acting_for(caller) as described:
            call = pb.ToolCall(caller=described, tool=tool, arguments_json=encoded, wants_progress=True)
            return decode_result(self._runner.run(self._service.call_tool(call, report)))

    def configure(self, changes: Mapping[str, object]) -> None:
        """Changes settings as an admin would. None resets one."""
        settings = self._settings_with(changes)
        self._runner.run(self._service.configure(pb.Json(value_json=encode(settings))))
        self._settings = settings

    def deliver(self, event: Event) -> None:
        """Gives an event to the handler whose pattern matches, if there is one."""
        members = asdict(event)
        message = pb.Event(unix_millis=round(members.pop("time").timestamp() * 1000), **members)
        self._as_plugin(lambda caller: self._service.on_event(pb.EventDelivery(caller=caller, event=message)))

    def run_background(self, *, until: Callable[[], object], timeout: float = 30) -> None:
        """Runs the background functions until a condition holds, and then cancels them."""

        async def run(caller: pb.Caller) -> None:
            work = asyncio.create_task(self._service.run(caller))
            try:
                async with asyncio.timeout(timeout):
                    while not until():
                        await asyncio.sleep(0.005)
                        if work.done():
                            work.result()
            finally:
                work.cancel()
                await asyncio.wait([work])

        self._as_plugin(run)

    def judge(self, guard: str, call: Call) -> Verdict | None:
        """Shows a call to a guard: to its `after` if the call has a result, and else to its `before`.

        Returns None if the broker would not show it that call.
        """
        declared = {each.name: each for each in self._manifest.guards}[guard]
        if not _watches(declared, call):
            return None
        members = asdict(call)
        arguments, result = members.pop("arguments"), members.pop("result")
        members.update(caller=self._broker.describe(call.caller), listed_as=call.listed_as or call.tool)
        message = pb.GuardedCall(
            **members,
            guard=guard,
            arguments_json=encode(arguments),
            result_json=encode(result) if result else b"",
        )
        with self._broker.acting_for(self._self) as caller:
            message.self.CopyFrom(caller)
            return _verdict_of(self._runner.run(self._service.judge(message)), call)

    def _as_plugin(self, work: Callable[[pb.Caller], Coroutine[Any, Any, T]]) -> T:
        with self._broker.acting_for(self._self) as caller:
            return self._runner.run(work(caller))

    def _settings_with(self, changes: Mapping[str, object]) -> dict[str, object]:
        known = json.loads(self._manifest.settings_schema_json or b"{}").get("properties", {})
        for name in changes:
            require(name in known, "INVALID_ARGUMENT", f'The plugin has no setting "{name}".')
        settings = {name: value for name, value in {**self._settings, **changes}.items() if value is not None}
        if self._declared_settings is not None:  # the broker checks them against the schema, so "2" is no int
            self._declared_settings._parse(encode(settings), strict=True)
        return settings


def _check(manifest: pb.Manifest) -> None:
    """Finds the common reasons for which the broker would refuse the plugin."""
    code = "INVALID_ARGUMENT"
    permissions = [permission.name for permission in manifest.permissions]
    guards = [guard.name for guard in manifest.guards]
    for name in [manifest.name, *permissions, *guards, *(kind.name for kind in manifest.event_types)]:
        require(NAME.fullmatch(name), code, f'"{name}" must be a small letter and up to 31 more, digits or hyphens.')
    for tool in manifest.tools:
        require(TOOL_NAME.fullmatch(tool.name), code, f'"{tool.name}" must be up to 64 letters, digits, _, . or -.')
        require(tool.permission in ["", *permissions], code, f"{tool.name} needs a permission that is not declared.")
    for guard in manifest.guards:
        require(
            guard.before or guard.after, code, f"The guard {guard.name} must run before calls, after them, or both."
        )


def _watches(guard: pb.Guard, call: Call) -> bool:
    def selects(selectors: Iterable[str], names: list[str]) -> bool:
        return not selectors or bool({each.lower() for each in selectors} & {each.lower() for each in names})

    node = call.node or Node()
    tools = [name.lower() for name in (call.tool, call.listed_as) if name]
    return (
        (guard.after if call.result else guard.before)
        and (not guard.tools or any(matches(pattern.lower(), name) for pattern in guard.tools for name in tools))
        and selects(guard.nodes, [node.id, node.name, *("tag:" + tag for tag in node.tags)])
        and selects(guard.credentials, [call.caller.id, call.caller.name])
    )


def _verdict_of(verdict: pb.Verdict, call: Call) -> Verdict:
    replacement = json.loads(verdict.replacement_json or b"null")
    changeable = call.result or call.method == "tools/call"
    require(replacement is None or changeable, "INVALID_RESULT", "Only a tool's arguments can be changed.")
    if verdict.decision == pb.Verdict.DECISION_REFUSE:
        return Refuse(verdict.reason)
    if verdict.decision == pb.Verdict.DECISION_ASK_OWNER:
        require(not call.result, "INVALID_RESULT", "The guard's verdict asks for approval of a call that has run.")
        return AskOwner(verdict.reason, replacement)
    return Allow() if replacement is None else Change(replacement)
