"""Runs sessions with the official Python client. ../session.go describes the input and the output."""

import json
import sys
from typing import Any

import anyio
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.oauth import BearerAuth
from mcp.client.sse import sse_client
from pydantic import BaseModel

Object = dict[str, Any]


async def elicit(context: object, params: object) -> types.ElicitResult:
    return types.ElicitResult(action="accept", content={"name": "Ada"})


async def sample(context: object, params: object) -> types.CreateMessageResult:
    return types.CreateMessageResult(role="assistant", model="none", content=types.TextContent(text="Hello."))


def connect(entry: Object, token: str, legacy: bool) -> Client:
    server = entry.get("url") or StdioServerParameters(**entry)
    return Client(
        sse_client(entry["url"]) if entry.get("type") == "sse" else server,
        auth=BearerAuth(token) if token else None,
        mode="legacy" if legacy else "auto",
        read_timeout_seconds=60,
        elicitation_callback=elicit,
        sampling_callback=sample,
    )


async def dispatch(client: Client, method: str, params: Object) -> BaseModel:
    match method:
        case "tools/list":
            return await client.list_tools()
        case "tools/call":
            return await client.call_tool(**params)
        case "prompts/list":
            return await client.list_prompts()
        case "prompts/get":
            return await client.get_prompt(**params)
        case "resources/list":
            return await client.list_resources()
        case "resources/templates/list":
            return await client.list_resource_templates()
        case "resources/read":
            return await client.read_resource(**params)
    raise ValueError(f"unknown method {method}")


def as_json(value: BaseModel) -> Object:
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True)


async def send(client: Client, request: Object) -> Object:
    try:
        return {"result": as_json(await dispatch(client, request["method"], request["params"]))}
    except MCPError as error:
        return {"error": as_json(error.error)}


async def run(session: Object) -> Object:
    try:
        async with connect(session["entry"], session["token"], session["legacy"]) as client:
            answers = [await send(client, request) for request in session["requests"]]
            return {"answers": answers}
    except Exception as error:
        return {"failure": repr(error)}


async def main() -> None:
    plan = json.load(sys.stdin)
    waiting = iter(plan["sessions"].items())
    outcomes: Object = {}

    async def work() -> None:
        for name, session in waiting:
            outcomes[name] = await run(session)

    async with anyio.create_task_group() as group:
        for _ in range(plan["parallel"]):
            group.start_soon(work)
    json.dump(outcomes, sys.stdout)


anyio.run(main)
