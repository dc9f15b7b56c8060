import asyncio

from ._context import Context, ProgressSink
from ._contract import Broker, matches
from ._errors import PluginError
from ._events import event_of
from ._guards import call_of, verdict_message
from ._pb import plugin_pb2 as pb
from ._plugin import Plugin, Task
from ._result import encode_result
from ._threads import Threads


class Service:
    """Turns the contract's calls into calls of a plugin's handlers, for the broker and for tests alike."""

    def __init__(self, plugin: Plugin, broker: Broker) -> None:
        self._plugin = plugin
        self._broker = broker
        self._start = pb.StartRequest()
        self._threads = Threads()

    def close(self) -> None:
        self._threads.close()

    def _context(self, caller: pb.Caller, progress: ProgressSink | None = None) -> Context:
        return Context(self._broker, self._start, caller, progress)

    async def describe(self, _: pb.Empty) -> pb.Manifest:
        return self._plugin._manifest

    async def start(self, request: pb.StartRequest) -> pb.Empty:
        self._start = request
        await self.configure(pb.Json(value_json=request.settings_json))
        ctx = self._context(request.caller)
        for task in self._plugin._migrations[request.stored_format :]:
            await self._migrate(task, ctx)
        for task in self._plugin._starters:
            await task(ctx)
        return pb.Empty()

    async def _migrate(self, task: Task, ctx: Context) -> None:
        if not self._plugin._manifest.per_user:
            await task(ctx)
            return
        for user in await ctx.users():
            try:
                await task(ctx.for_user(user.id))
            except PluginError as error:
                if error.code != "UNKNOWN_USER":  # they were removed meanwhile
                    raise

    async def run(self, caller: pb.Caller) -> pb.Empty:
        # The first failure ends the process, and a cancel reaches every task.
        await asyncio.gather(*(task(self._context(caller)) for task in self._plugin._background))
        return pb.Empty()

    async def configure(self, settings: pb.Json) -> pb.Empty:
        if self._plugin._settings is not None:
            self._plugin._settings._configure(settings.value_json)
        return pb.Empty()

    async def call_tool(self, call: pb.ToolCall, progress: ProgressSink) -> bytes:
        ctx = self._context(call.caller, progress if call.wants_progress else None)
        return encode_result(await self._plugin._tools[call.tool].call(ctx, call.arguments_json, self._threads))

    async def on_event(self, delivery: pb.EventDelivery) -> pb.Empty:
        for pattern, handler in self._plugin._event_handlers:
            if matches(pattern, delivery.event.type):
                await handler(self._context(delivery.caller), event_of(delivery.event))
                break
        return pb.Empty()

    async def judge(self, call: pb.GuardedCall) -> pb.Verdict:
        hook = self._plugin._guards[call.guard]._hooks["after" if call.result_json else "before"]
        return verdict_message(await hook(self._context(call.self), call_of(call)))
