import copy
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ._contract import Broker, encode, valid_text
from ._pb import plugin_pb2 as pb
from ._result import Result, decode_result
from ._storage import Storage, named_user

ProgressSink = Callable[[bytes], Awaitable[None]]

FIRST_USER = "user_first"
"""The id of the user that every broker starts with. A record that names no user is theirs."""


@dataclass(frozen=True)
class User:
    """A person. Their name can change, and their id is never used again."""

    id: str
    name: str = ""
    role: str = "member"
    """One of "admin", "member" and "auditor"."""
    disabled: bool = False


@dataclass(frozen=True)
class Caller:
    """Who is asking. The plugin never sees their credential."""

    kind: str = "token"
    """One of "owner" (an admin in person), "member", "token", "node", "credential", "public" and "plugin"."""
    id: str = ""
    name: str = ""
    read_only: bool = False
    permissions: tuple[str, ...] = ()
    """Those of this plugin's permissions that the caller has."""
    user: User | None = None
    """The person for whom the caller acts. The public and a plugin have none."""
    delegated: bool = False
    """Someone else made the credential for that user, so it must learn nothing that is private to them."""


@dataclass(frozen=True)
class Node:
    """A machine of the fleet."""

    id: str = ""
    name: str = ""
    online: bool = True
    os: str = ""
    arch: str = ""
    tags: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    """Those that the plugin may call there for this caller. A guard is not told them."""


def user_of(user: pb.User) -> User:
    return User(user.id, user.name, user.role, user.disabled)


def caller_of(caller: pb.Caller) -> Caller:
    user = user_of(caller.user) if caller.HasField("user") else None
    permissions = tuple(caller.permissions)
    return Caller(caller.kind, caller.id, caller.name, caller.read_only, permissions, user, caller.delegated)


def node_of(node: pb.Node) -> Node:
    return Node(node.id, node.name, node.online, node.os, node.arch, tuple(node.tags), tuple(node.tools))


class Context:
    """A handler's caller, and the broker's services as far as that caller may use them. It ends with the handler."""

    def __init__(
        self, broker: Broker, start: pb.StartRequest, caller: pb.Caller, progress: ProgressSink | None = None
    ) -> None:
        self._broker = broker
        self._start = start
        self._handle = caller.handle
        self._progress = progress
        self._user_id = ""
        self.caller = caller_of(caller)
        self.storage = Storage(broker, caller.handle)
        headers = {"traceparent": caller.traceparent, "tracestate": caller.tracestate}
        self.trace_context = {name: value for name, value in headers.items() if value}
        """The call's W3C trace headers, if the broker exports traces. `call_tool` needs none of them."""

    @property
    def cache_dir(self) -> Path:
        """A folder for what the plugin can build again. It is not backed up, and in an upgrade two versions use it."""
        return Path(self._start.cache_dir)

    @property
    def public_url(self) -> str:
        """The broker's address, with no trailing slash."""
        return self._start.public_url

    def for_user(self, user_id: str) -> Self:
        """Returns a context in which a per-user plugin's storage and events are that user's. The caller stays."""
        other = copy.copy(self)
        other._user_id = named_user(user_id)
        other.storage = Storage(self._broker, self._handle, other._user_id)
        return other

    async def users(self) -> list[User]:
        """Lists the broker's users, by name."""
        answer = await self._broker.request("ListUsers", pb.Handle(handle=self._handle), pb.UserList)
        return [user_of(user) for user in answer.users]

    async def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        """Tells a tool's caller, if they asked, how far the call has come. `done` must rise each time."""
        if self._progress is not None:
            params = {"progress": done, "total": total, "message": message}
            await self._progress(encode({name: value for name, value in params.items() if value is not None}))

    async def call_tool(self, name: str, arguments: Mapping[str, object] | None = None) -> Result:
        """Calls a tool that the plugin has in `uses_tools`. A node's tool needs `node_id` among its arguments."""
        call = pb.HostToolCall(handle=self._handle, tool=name, arguments_json=encode(dict(arguments or {})))
        return decode_result((await self._broker.request("CallTool", call, pb.Json)).value_json)

    async def nodes(self) -> list[Node]:
        """Lists the nodes that the caller sees. The plugin must have `uses_tools`."""
        answer = await self._broker.request("ListNodes", pb.Handle(handle=self._handle), pb.NodeList)
        return [node_of(node) for node in answer.nodes]

    async def audit(self, action: str, subject: str) -> None:
        """Records that the caller did something, and returns when that is on disk. Neither text may hold a secret."""
        request = pb.AuditRequest(handle=self._handle, action=action, subject=valid_text(subject))
        await self._broker.request("Audit", request, pb.Empty)

    async def publish(self, name: str, text: str, *, path: str = "", details: Mapping[str, str] | None = None) -> None:
        """Publishes an event that `Plugin.event_type` has declared. It may leave the broker, so it holds no secret."""
        valid = {key: valid_text(value) for key, value in (details or {}).items()}
        event = pb.Publication(
            handle=self._handle, name=name, text=valid_text(text), path=path, details=valid, user_id=self._user_id
        )
        await self._broker.request("Publish", event, pb.Empty)
