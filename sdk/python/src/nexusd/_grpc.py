"""A plugin's process: its handshake, its gRPC server and its channel to the broker."""

import asyncio
import io
import os
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NoReturn, cast
from urllib.parse import quote

import grpc
from google.protobuf.message import Message
from google.rpc import status_pb2
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from ._contract import M
from ._errors import PluginError
from ._log import coded, log_to_broker
from ._pb import plugin_pb2 as pb
from ._plugin import Plugin
from ._service import Service

_CONTRACT_VERSION = 1
_DETAILS = "grpc-status-details-bin"
_MAX_ERROR = 4 << 10  # a status travels in a header, and the peer hangs up on a huge one
_MAX_WAITING = 1 << 16  # above the broker's own limits on open calls

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # the broker has the limits
    ("grpc.max_metadata_size", 64 << 10),
    ("grpc.http2.bdp_probe", 0),  # both ends are on one machine, and the broker hangs up on many pings
]
# By default, gRPC cancels calls at random once a thousand have arrived together.
_SERVER_OPTIONS = [
    ("grpc.server.max_pending_requests", _MAX_WAITING),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_WAITING),
]


class _Channel:
    """The broker's Host service. It connects at the first request, since the socket exists only from Start on."""

    def __init__(self, socket: str) -> None:
        options = [*_OPTIONS, ("grpc.default_authority", "localhost"), ("grpc.enable_retries", 0)]
        self._channel = grpc.aio.insecure_channel(_address(socket), options)

    async def request(self, method: str, message: Message, answer: type[M]) -> M:
        call = self._channel.unary_unary(f"/{pb.DESCRIPTOR.package}.Host/{method}", _serialize, answer.FromString)
        try:
            return await call(message)
        except grpc.aio.AioRpcError as error:
            raise _decode(error) from None


def _address(socket: str) -> str:
    return "unix:" + quote(socket)  # gRPC reads it as a URI


def _serialize(message: Message) -> bytes:
    return message.SerializeToString()


def _decode(error: grpc.aio.AioRpcError) -> PluginError:
    for encoded in error.trailing_metadata().get_all(_DETAILS):
        for detail in status_pb2.Status.FromString(cast(bytes, encoded)).details:
            if detail.Unpack(failure := pb.Error()):
                return PluginError(failure.code, failure.message)
    if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return PluginError("REQUEST_TOO_LARGE", "The plugin's request to the broker is over the size limit.")
    return PluginError("OUTCOME_UNKNOWN", f"The plugin's request to the broker failed with {error.code().name}.")


def _encode(error: PluginError) -> bytes:
    status = status_pb2.Status(code=grpc.StatusCode.UNKNOWN.value[0])
    message = error.message.encode(errors="replace")[:_MAX_ERROR].decode(errors="ignore")
    status.details.add().Pack(pb.Error(code=error.code, message=message))
    return _serialize(status)


def _handlers(name: str, service: Service) -> dict[str, "grpc.RpcMethodHandler[Any, Any]"]:
    @asynccontextmanager
    async def reporting(rpc: "grpc.aio.ServicerContext[Any, Any]") -> AsyncIterator[None]:
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            # A handler that has only awaited a cancelled task must answer too, which gRPC would not do.
            if (task := asyncio.current_task()) and task.cancelling() and not isinstance(error, Exception):
                raise
            await rpc.abort(grpc.StatusCode.UNKNOWN, "", ((_DETAILS, _encode(coded(name, error))),))

    def unary(method: Callable[[M], Awaitable[Message]], request: type[M]) -> "grpc.RpcMethodHandler[Any, Any]":
        async def handle(message: M, rpc: "grpc.aio.ServicerContext[M, Message]") -> Message:
            async with reporting(rpc):
                return await method(message)

        return grpc.unary_unary_rpc_method_handler(handle, request.FromString, _serialize)

    async def call_tool(call: pb.ToolCall, rpc: "grpc.aio.ServicerContext[pb.ToolCall, pb.ToolEvent]") -> None:
        writing = asyncio.Lock()  # a handler may report progress from several tasks, and after it has returned
        running = True

        async def progress(params: bytes) -> None:
            async with writing:
                if running:
                    await rpc.write(pb.ToolEvent(progress_json=params))

        async with reporting(rpc):
            try:
                result = await service.call_tool(call, progress)
            finally:
                async with writing:
                    running = False
        await rpc.write(pb.ToolEvent(result_json=result))

    return {
        "Describe": unary(service.describe, pb.Empty),
        "Start": unary(service.start, pb.StartRequest),
        "Run": unary(service.run, pb.Caller),
        "Configure": unary(service.configure, pb.Json),
        "OnEvent": unary(service.on_event, pb.EventDelivery),
        "BeforeCall": unary(service.judge, pb.GuardedCall),
        "AfterCall": unary(service.judge, pb.GuardedCall),
        "CallTool": grpc.unary_stream_rpc_method_handler(call_tool, pb.ToolCall.FromString, _serialize),
    }


async def _listen(plugin: Plugin, host_socket: str) -> None:
    handlers = _handlers(plugin._manifest.name, Service(plugin, _Channel(host_socket)))
    server = grpc.aio.server(
        handlers=[grpc.method_handlers_generic_handler(f"{pb.DESCRIPTOR.package}.Plugin", handlers)],
        options=_OPTIONS + _SERVER_OPTIONS,
    )
    checks = health.aio.HealthServicer()
    await checks.set("plugin", health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    socket = os.path.join(os.environ["PLUGIN_UNIX_SOCKET_DIR"], "plugin.sock")
    server.add_insecure_port(_address(socket))
    await server.start()
    print(f"\n1|{_CONTRACT_VERSION}|unix|{socket}|grpc", flush=True)  # on a line of its own, whatever came before
    await server.wait_for_termination()


def _exit_with_broker() -> None:
    """The broker holds standard input open until it stops the plugin, or dies."""
    pipe = os.dup(0)
    with open(os.devnull) as empty:  # a program that the plugin starts would wait on the pipe for ever
        os.dup2(empty.fileno(), 0)

    def watch() -> None:
        while os.read(pipe, 1024):
            pass
        os._exit(0)

    threading.Thread(target=watch, daemon=True).start()


def serve(plugin: Plugin) -> NoReturn:
    host_socket = os.environ.get("NEXUS_HOST_SOCKET")
    if not host_socket:
        sys.exit("This is a Nexusd plugin. Install its folder with: nexusd plugin install FOLDER")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # or what it prints would reach the log much later
    log_to_broker()
    _exit_with_broker()
    asyncio.run(_listen(plugin, host_socket))
    sys.exit()
