"""The plugin that both these tests and the broker's end-to-end tests run."""

import asyncio
import logging
import os
import threading
from collections.abc import Awaitable
from typing import Annotated, Literal

from pydantic import BaseModel, Field, SecretStr

from nexusd import (
    Allow,
    AskOwner,
    Call,
    Change,
    Check,
    Context,
    Delete,
    Event,
    Plugin,
    PluginError,
    Put,
    Refuse,
    Result,
    Verdict,
)


class Settings(BaseModel):
    keep: int = Field(default=10, ge=1, description="how many to keep")
    key: SecretStr | None = None
    colours: set[str] = {"red", "green", "blue", "black", "white"}


class Who(BaseModel):
    kind: str
    name: str
    permissions: list[str]


plugin = Plugin("snake", version="1", uses_tools={"echo*", "count", "absent"})
settings = plugin.settings(Settings)
plugin.permission("secrets", "Read the key.")
plugin.event_type("rang", "The bell has rung.")
unblocked = threading.Event()


@plugin.migration
async def rename_count(ctx: Context) -> None:
    if old := await ctx.storage.get("old-count"):
        await ctx.storage.apply(Put("count", old.value), Delete(old.key))


@plugin.on_start
async def mark_start(ctx: Context) -> None:
    await ctx.storage.put_json("started", ctx.cache_dir.is_dir())


@plugin.background
async def mark_background(ctx: Context) -> None:
    await ctx.storage.put_json("background", ctx.caller.kind)
    await asyncio.Event().wait()


@plugin.tool(read_only=True)
def whoami(ctx: Context) -> Who:
    """Say who is asking."""
    return Who(kind=ctx.caller.kind, name=ctx.caller.name, permissions=list(ctx.caller.permissions))


@plugin.tool(read_only=True)
def trace(ctx: Context) -> dict[str, str]:
    return ctx.trace_context


@plugin.tool(read_only=True)
def repeat(json: Annotated[str, Field(description="the text")], copy: int = 1) -> str:
    return json * copy


@plugin.tool(read_only=True)
def halve(number: float) -> float:
    return number / 2


@plugin.tool(read_only=True, permission="secrets")
async def show_settings() -> str:
    current = settings.get()
    return f"{current.keep} {current.key and current.key.get_secret_value()}"


@plugin.tool(harmless=True)
async def count(ctx: Context) -> int:
    return await ctx.storage.update("count", int, lambda previous: (previous or 0) + 1)


@plugin.tool(read_only=True)
async def read(ctx: Context, key: str) -> str:
    entry = await ctx.storage.get(key)
    return entry.value.decode() if entry else "absent"


@plugin.tool(read_only=True)
async def write_anyway(ctx: Context) -> None:
    await ctx.storage.put_json("a", 1)


@plugin.tool()
async def relay(ctx: Context, node: str) -> Result:
    await ctx.progress(1, 2, "halfway")
    nodes = await ctx.nodes()
    result = await ctx.call_tool("echo", {"node_id": node, "nodes": [each.name for each in nodes]})
    await ctx.audit("relayed", node)
    return result


@plugin.tool()
async def misbehave(
    ctx: Context, how: Literal["refuse", "raise", "group", "stray", "cat", "exit", "hang"], text: str = ""
) -> None:
    if how == "refuse":
        raise PluginError("NO_WAY", text)
    if how == "raise":
        raise KeyError(text)
    if how == "group":
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.call_tool("whoami"))
    if how == "stray":
        raise asyncio.CancelledError
    if how == "cat":
        await (await asyncio.create_subprocess_exec("cat")).wait()
        return
    if how == "exit":
        os._exit(3)
    try:
        print("hanging")
        await ctx.progress(1, message="this takes a while")
        await asyncio.Event().wait()
    finally:
        logging.getLogger(__name__).warning("cancelled")


@plugin.tool()
def block(release: bool = False) -> str:
    if release:
        unblocked.set()
    else:
        print("blocking\n", end="")
    return str(unblocked.wait(120))


@plugin.tool()
async def ring(ctx: Context) -> None:
    await ctx.publish("rang", "It rang.", path="/bell", details={"times": "2"})


@plugin.on_event("snake.r*")
async def remember(ctx: Context, event: Event) -> None:
    await ctx.storage.put_json("heard", [event.type, event.text, event.path, event.details, event.time.year > 2000])


guard = plugin.guard("careful", description="Watches echoes.", tools=["echo*"], nodes=["tag:prod"])


@guard.before
async def check(ctx: Context, call: Call) -> Verdict:
    match call.arguments.get("say"):
        case "rm":
            return Refuse(f"{call.caller.name} may not remove on {call.node and call.node.name}.")
        case "reboot":
            return AskOwner("It would reboot.", {"say": "reboot gently"})
        case "hi":
            return Change(call.arguments | {"say": "hello"})
        case "bug":
            raise RuntimeError
    return Allow()


@guard.after
async def mask(ctx: Context, call: Call) -> Verdict:
    if "hunter2" in str(call.result):
        return Change({"content": [{"type": "text", "text": "masked"}]})
    return Allow()


async def code_of(request: Awaitable[object]) -> str:
    try:
        await request
    except PluginError as error:
        return error.code
    return "ok"


@plugin.tool()
async def exercise(ctx: Context) -> str:
    """Check the rules of the services, which the broker and the tests' host must share."""
    storage = ctx.storage
    keys = [f"k/{number:03}" for number in range(100)] + ["k/\uffff", "k/\U00010000"]
    version = await storage.apply(*(Put(key, key.encode(), if_version=0) for key in keys), Put("l", b"", sealed=True))
    assert [entry.key async for entry in storage.scan("k/")] == keys
    assert [entry.key async for entry in storage.scan("k/", after="k/050", reverse=True)] == keys[49::-1]
    assert {entry.version async for entry in storage.scan("k/", after="k/090")} == {version}

    assert await code_of(storage.apply(Delete("l"), Check("k/000", version + 1))) == "CONFLICT"
    assert await code_of(storage.apply(Put("l", b"x", if_version=0))) == "CONFLICT"
    assert (entry := await storage.get("l")) and entry.value == b""
    assert await storage.apply(Delete("l", if_version=version), Check("absent", 0)) > version
    assert await storage.get("l") is None

    await storage.put_json("who", who := Who(kind="a", name="é", permissions=[]))
    assert await storage.get_json("who", Who) == who
    await asyncio.gather(*(storage.update("list", list[int], lambda old: [*(old or []), 1]) for _ in range(8)))
    assert await storage.get_json("list", list[int]) == [1] * 8

    largest = bytes(4 << 20)
    await storage.apply(Put("é" * 256, largest))
    assert (entry := await storage.get("é" * 256)) and entry.value == largest
    for request, code in [
        (storage.get("é" * 257), "INVALID_ARGUMENT"),
        (storage.apply(Put("", b"")), "INVALID_ARGUMENT"),
        (storage.apply(Put("a", b""), Delete("a")), "INVALID_ARGUMENT"),
        (storage.apply(Put("a", largest + b"!")), "REQUEST_TOO_LARGE"),
        (storage.apply(*(Put(str(number), largest) for number in range(5))), "REQUEST_TOO_LARGE"),
        (storage.apply(*(Delete(str(number)) for number in range(257))), "REQUEST_TOO_LARGE"),
        (ctx.call_tool("whoami"), "FORBIDDEN"),
        (ctx.call_tool("absent"), "UNKNOWN_TOOL"),
        (ctx.publish("undeclared", "text"), "FORBIDDEN"),
        (ctx.publish("rang", " "), "INVALID_ARGUMENT"),
        (ctx.publish("rang", "text", path="//elsewhere"), "INVALID_ARGUMENT"),
        (ctx.audit("two words", ""), "INVALID_ARGUMENT"),
    ]:
        assert await code_of(request) == code
    return "exercised"


if __name__ == "__main__":
    print("no end of line", end="")
    plugin.serve()
