"""The broker's services in memory, for `nexusd.testing`. One test runs the same plugin on this and on the broker."""

import asyncio
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any, cast

from google.protobuf.message import Message

from ._context import FIRST_USER, Caller, Node, User
from ._contract import M, matches
from ._errors import PluginError
from ._events import Event
from ._pb import plugin_pb2 as pb
from ._result import Result, encode_result

NAME = re.compile(r"[a-z][a-z0-9-]{0,31}")
TOOL_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")

ADMIN = User(FIRST_USER, "admin", "admin")

_DETAIL_NAME = re.compile(r"[a-z][a-z0-9_]{0,31}")
_EVENT_PATH = re.compile(r"(/[A-Za-z0-9_][A-Za-z0-9/_.~%?&=+-]{0,500})?")
_MAX_DETAILS = 8
_MAX_KEY = 512
_MAX_VALUE = 4 << 20
_MAX_OPERATIONS = 256
_MAX_BATCH = 16 << 20


def require(holds: object, code: str, message: str) -> None:
    if not holds:
        raise PluginError(code, message)


def _check_keys(*keys: str) -> None:
    fit = all(len(key.encode()) <= _MAX_KEY for key in keys)
    require(fit, "INVALID_ARGUMENT", f"A storage key must be UTF-8 text of at most {_MAX_KEY} bytes.")


class MemoryBroker:
    def __init__(self, manifest: pb.Manifest) -> None:
        self._manifest = manifest
        self._callers: dict[int, Caller] = {}
        self._numbers = itertools.count(1)  # for handles and versions
        self.users = {FIRST_USER: ADMIN}
        self.spaces: dict[str, dict[str, pb.Entry]] = defaultdict(dict)
        """Entries by their user's id. Shared ones count as the first user's."""
        self.tools: dict[str, Callable[[dict[str, Any]], Result]] = {}
        self.nodes: list[Node] = []
        self.published: list[Event] = []
        self.audited: list[tuple[str, str]] = []

    def store(self, key: str, value: bytes) -> None:
        self.spaces[FIRST_USER][key] = pb.Entry(key=key, value=value, version=next(self._numbers))

    def describe(self, caller: Caller) -> pb.Caller:
        declared = [permission.name for permission in self._manifest.permissions]
        has_all = caller.kind in ("owner", "plugin") or (caller.kind == "member" and self._manifest.per_user)
        held = [name for name in declared if has_all or name in caller.permissions]
        user = self._user_of(caller)
        members = asdict(caller)
        members.update(permissions=held, user=user and asdict(user))
        return pb.Caller(**members)

    def admits(self, caller: Caller) -> bool:
        user = self._user_of(caller)
        if user is None:
            return not self._manifest.per_user
        acts = user.id in self.users and not user.disabled and user.role != "auditor"
        return acts and not (self._manifest.per_user and caller.delegated)

    def _user_of(self, caller: Caller) -> User | None:
        return caller.user or (None if caller.kind in ("plugin", "public") else self.users.get(FIRST_USER, ADMIN))

    def _whose(self, handle: int, asked: str) -> str:
        """Returns the id of the user whose data a request means, which is empty unless the plugin is per-user."""
        if not self._manifest.per_user:
            require(not asked, "FORBIDDEN", "The plugin does not declare that its data is per user.")
            return ""
        user = self._user_of(self._callers[handle])
        user_id = asked or (user.id if user else "")
        require(user_id, "FORBIDDEN", "The data is per user, and this caller acts for none. Use for_user.")
        require(user_id in self.users, "UNKNOWN_USER", f'There is no user with the id "{user_id}".')
        return user_id

    def _space(self, handle: int, asked: str) -> dict[str, pb.Entry]:
        return self.spaces[self._whose(handle, asked) or FIRST_USER]

    @contextmanager
    def acting_for(self, caller: Caller) -> Iterator[pb.Caller]:
        described = self.describe(caller)
        described.handle = next(self._numbers)
        self._callers[described.handle] = caller
        try:
            yield described
        finally:
            del self._callers[described.handle]

    async def request(self, method: str, message: Message, answer: type[M]) -> M:
        await asyncio.sleep(0)  # other tasks run during a real request too
        methods: dict[str, Callable[[Any], Message]] = {
            "Get": self._get,
            "Scan": self._scan,
            "Apply": self._apply,
            "Audit": self._audit,
            "Publish": self._publish,
            "ListNodes": self._list_nodes,
            "ListUsers": self._list_users,
            "CallTool": self._call_tool,
        }
        require(
            cast(Any, message).handle in self._callers, "FORBIDDEN", "The call that brought this context has ended."
        )
        return cast(M, methods[method](message))

    def _get(self, request: pb.GetRequest) -> pb.Entry:
        _check_keys(request.key)
        entries = self._space(request.handle, request.user_id)
        require(request.key in entries, "NOT_FOUND", "Nothing is stored under that key.")
        return entries[request.key]

    def _scan(self, request: pb.ScanRequest) -> pb.ScanResponse:
        _check_keys(request.prefix, request.after)
        entries = self._space(request.handle, request.user_id)
        keys = sorted((key for key in entries if key.startswith(request.prefix)), reverse=request.reverse)
        if request.after:
            keys = [key for key in keys if (key < request.after if request.reverse else key > request.after)]
        page = [entries[key] for key in keys[: request.limit]]
        return pb.ScanResponse(entries=page, more=len(keys) > request.limit)

    def _apply(self, batch: pb.Batch) -> pb.Applied:
        keys = [op.key for op in batch.operations]
        sizes = [len(op.value) for op in batch.operations]
        _check_keys(*keys)
        places = {(self._whose(batch.handle, op.user_id), op.key) for op in batch.operations}
        require(
            all(keys) and len(places) == len(keys),
            "INVALID_ARGUMENT",
            "Each operation of a batch needs a key of its own that is not empty.",
        )
        require(
            len(keys) <= _MAX_OPERATIONS and max(sizes, default=0) <= _MAX_VALUE and sum(sizes) <= _MAX_BATCH,
            "REQUEST_TOO_LARGE",
            f"A value may be {_MAX_VALUE >> 20} MiB, and a batch {_MAX_BATCH >> 20} MiB in {_MAX_OPERATIONS} steps.",
        )
        require(not self._callers[batch.handle].read_only, "FORBIDDEN", "The credential is read-only for this plugin.")
        for op in batch.operations:
            old = self._space(batch.handle, op.user_id).get(op.key, pb.Entry())
            unchanged = not op.HasField("if_version") or op.if_version == old.version
            require(unchanged, "CONFLICT", f'The key "{op.key}" has changed since it was read. Nothing was written.')
        version = next(self._numbers)
        for op in batch.operations:
            entries = self._space(batch.handle, op.user_id)
            if op.kind == pb.Operation.KIND_DELETE:
                entries.pop(op.key, None)
            elif op.kind != pb.Operation.KIND_CHECK:
                entries[op.key] = pb.Entry(key=op.key, value=op.value, version=version)
        return pb.Applied(version=version)

    def _audit(self, request: pb.AuditRequest) -> pb.Empty:
        require(TOOL_NAME.fullmatch(request.action), "INVALID_ARGUMENT", "An action needs a name such as note.read.")
        self.audited.append((request.action, request.subject))
        return pb.Empty()

    def _publish(self, event: pb.Publication) -> pb.Empty:
        plugin = self._manifest.name
        declared = any(kind.name == event.name for kind in self._manifest.event_types)
        require(declared, "FORBIDDEN", f'The plugin {plugin} declares no event named "{event.name}".')
        details_fit = len(event.details) <= _MAX_DETAILS and all(map(_DETAIL_NAME.fullmatch, event.details))
        require(
            event.text.strip() and _EVENT_PATH.fullmatch(event.path) and details_fit,
            "INVALID_ARGUMENT",
            f"An event needs a text. It may have a path, and {_MAX_DETAILS} details with names such as node_id.",
        )
        whose, kind = self._whose(event.handle, event.user_id), f"{plugin}.{event.name}"
        self.published.append(Event(kind, event.text, event.path, dict(event.details), plugin, private_to=whose))
        return pb.Empty()

    def _list_users(self, _: pb.Handle) -> pb.UserList:
        return pb.UserList(users=map(asdict, sorted(self.users.values(), key=lambda user: user.name.lower())))

    def _uses(self, tool: str) -> bool:
        return any(matches(pattern, tool) for pattern in self._manifest.uses.tools)

    def _list_nodes(self, _: pb.Handle) -> pb.NodeList:
        require(self._manifest.uses.tools, "FORBIDDEN", "The plugin has no uses_tools.")
        return pb.NodeList(nodes=[asdict(node) | {"tools": filter(self._uses, node.tools)} for node in self.nodes])

    def _call_tool(self, call: pb.HostToolCall) -> pb.Json:
        require(self._uses(call.tool), "FORBIDDEN", f"The plugin does not have {call.tool} in its uses_tools.")
        require(call.tool in self.tools, "UNKNOWN_TOOL", f"The test's host has no tool named {call.tool}.")
        return pb.Json(value_json=encode_result(self.tools[call.tool](json.loads(call.arguments_json))))
