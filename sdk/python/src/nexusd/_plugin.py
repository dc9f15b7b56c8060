import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NoReturn, TypeVar

from pydantic import BaseModel

from ._context import Context
from ._contract import encode, require_async
from ._events import Event
from ._guards import Guard
from ._pb import plugin_pb2 as pb
from ._settings import Settings
from ._tools import Tool

F = TypeVar("F", bound=Callable[..., Any])
S = TypeVar("S", bound=BaseModel)

Task = Callable[[Context], Awaitable[None]]
EventHandler = Callable[[Context, Event], Awaitable[None]]


def _names(values: Iterable[str]) -> list[str]:
    if isinstance(values, str):  # each of its letters would count as a name
        raise TypeError(f"write [{values!r}]: this takes a list of names")
    return sorted(values)  # a set's order differs from run to run, and the manifest must not


class Plugin:
    """A plugin's description and its handlers.

    Its name has up to 32 small letters, digits and hyphens. `uses_tools` has the names and patterns, such as "read_*",
    of the tools that it calls. `per_user` gives each user storage and events of their own, which nobody else reaches,
    and which go when the user is removed.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str = "",
        description: str = "",
        uses_tools: Iterable[str] = (),
        per_user: bool = False,
    ) -> None:
        uses = pb.Uses(tools=_names(uses_tools))
        self._manifest = pb.Manifest(name=name, version=version, description=description, uses=uses, per_user=per_user)
        self._tools: dict[str, Tool] = {}
        self._guards: dict[str, Guard] = {}
        self._settings: Settings[Any] | None = None
        self._event_handlers: list[tuple[str, EventHandler]] = []
        self._migrations: list[Task] = []
        self._starters: list[Task] = []
        self._background: list[Task] = []

    def tool(
        self,
        *,
        name: str = "",
        description: str = "",
        read_only: bool = False,
        harmless: bool = False,
        permission: str = "",
    ) -> Callable[[F], F]:
        """Decorates a function, whose name, docstring and type hints describe the tool.

        `read_only` promises that no call changes anything, and `harmless` that a call only adds. `permission` names one
        of the plugin's permissions that a caller needs. A parameter of the type `Context` is not an argument.
        """

        def add(function: F) -> F:
            tool_name = name or function.__name__
            if tool_name in self._tools:
                raise ValueError(f"the plugin already has a tool named {tool_name}")
            tool = self._tools[tool_name] = Tool(function)
            definition = tool.schemas() | {"annotations": {"destructiveHint": not (read_only or harmless)}}
            if text := description or inspect.getdoc(function):
                definition["description"] = text
            access = pb.ACCESS_READS if read_only else pb.ACCESS_WRITES
            self._manifest.tools.add(
                name=tool_name, definition_json=encode(definition), access=access, permission=permission
            )
            return function

        return add

    def permission(self, name: str, description: str) -> None:
        """Declares a permission. It is granted to a token or a member as PLUGIN.NAME."""
        self._manifest.permissions.add(name=name, description=description)

    def settings(self, model: type[S]) -> Settings[S]:
        """Gives the plugin settings. Each needs a default. A `SecretStr` can be written, but is never shown."""
        if self._settings is not None:
            raise ValueError("the plugin already has settings")
        settings = self._settings = Settings(model)
        self._manifest.settings_schema_json = encode(settings._schema())
        return settings

    def guard(
        self,
        name: str,
        *,
        description: str = "",
        tools: Iterable[str] = (),
        nodes: Iterable[str] = (),
        credentials: Iterable[str] = (),
    ) -> Guard:
        """Declares a guard, which watches the calls that match all three lists. An empty list matches every call.

        `tools` has names and patterns, `nodes` names, ids and "tag:NAME", and `credentials` names and ids.
        """
        if name in self._guards:
            raise ValueError(f"the plugin already has a guard named {name}")
        declared = self._manifest.guards.add(
            name=name,
            description=description,
            tools=_names(tools),
            nodes=_names(nodes),
            credentials=_names(credentials),
        )
        guard = self._guards[name] = Guard(declared)
        return guard

    def on_event(self, pattern: str) -> Callable[[EventHandler], EventHandler]:
        """Decorates the handler of the events that match a pattern such as "node.*". The first that matches counts.

        Events come one at a time and in order. One comes again if its handler fails or is cut short.
        """

        def add(handler: EventHandler) -> EventHandler:
            self._event_handlers.append((pattern, require_async(handler)))
            self._manifest.uses.events.append(pattern)
            return handler

        return add

    def event_type(self, name: str, description: str) -> None:
        """Declares an event that the plugin publishes. Others know it as PLUGIN.NAME."""
        self._manifest.event_types.add(name=name, description=description)

    def migration(self, task: Task) -> Task:
        """Decorates a function that turns stored data into the next format. Only add them, after the earlier ones.

        In a per-user plugin it runs once for each user.
        """
        self._migrations.append(require_async(task))
        self._manifest.storage_format = len(self._migrations)
        return task

    def on_start(self, task: Task) -> Task:
        """Decorates a function that gets the plugin ready, after the migrations and before any call."""
        self._starters.append(require_async(task))
        return task

    def background(self, task: Task) -> Task:
        """Decorates a function that runs until it is cancelled. An exception restarts the plugin."""
        self._background.append(require_async(task))
        return task

    def serve(self) -> NoReturn:
        """Runs the plugin until the broker stops it, or is gone."""
        from ._grpc import serve  # which imports this module, and which tests do without

        serve(self)
