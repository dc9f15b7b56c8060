"""What type hints and decorators become."""

import asyncio
import json
import math
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import pytest
from fixture import repeat
from pydantic import BaseModel, Field, SecretStr, computed_field

from nexusd import Context, Plugin, PluginError, Result
from nexusd._threads import Threads
from nexusd.testing import Host


class Tree(BaseModel):
    branches: list["Tree"] = []


@dataclass(frozen=True)
class Day:
    when: date


class Reading(BaseModel, extra="forbid"):
    value: float = 0
    key: SecretStr | None = None

    @computed_field
    def double(self) -> float:
        return 2 * self.value


NOT_FINITE = [math.nan, {"a": [math.inf]}, Reading(value=math.nan), [Reading(value=-math.inf)]]


def declare(function: Callable[..., object]) -> tuple[Plugin, dict[str, Any]]:
    plugin = Plugin("p")
    plugin.tool(name="t")(function)
    return plugin, json.loads(plugin._manifest.tools[0].definition_json)


def call(function: Callable[..., object], **arguments: object) -> Result:
    with Host(declare(function)[0]) as host:
        return host.call("t", arguments)


def test_hints_become_the_input_schema() -> None:
    assert declare(repeat)[1] == {
        "annotations": {"destructiveHint": True},
        "inputSchema": {
            "type": "object",
            "properties": {
                "json": {"type": "string", "description": "the text"},
                "copy": {"type": "integer", "default": 1},
            },
            "required": ["json"],
            "additionalProperties": False,
        },
    }


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({}, "json: Field required"),
        ({"json": "a", "copy": "2"}, "copy: Input should be a valid integer"),
        ({"json": "a", "other": "hunter2"}, "other: Extra inputs are not permitted"),
    ],
)
def test_arguments_that_do_not_fit_never_reach_the_function(arguments: dict[str, object], problem: str) -> None:
    with pytest.raises(PluginError) as failure:
        call(repeat, **arguments)
    assert str(failure.value) == f"INVALID_ARGUMENT: The arguments do not fit the tool: {problem}."


def test_arguments_arrive_as_their_types() -> None:
    def shift(day: Day, source: str | None = Field(default=None, alias="from")) -> Day:
        """Move a day."""
        assert source == "here"
        return Day(day.when.replace(year=2001))

    definition = declare(shift)[1]
    assert definition["description"] == "Move a day."
    assert definition["inputSchema"]["properties"]["from"]["type"] == ["string", "null"]
    assert definition["outputSchema"]["required"] == ["when"]
    result = call(shift, **{"day": {"when": "2000-01-02"}, "from": "here"})
    assert (result.text, result.structured) == ('{"when":"2001-01-02"}', {"when": "2001-01-02"})


def test_only_an_object_is_structured() -> None:
    def tree() -> Tree:
        return Tree()

    def days() -> set[Day]:
        return {Day(date(2000, 1, 2))}

    def either() -> Tree | Result:
        return Result.from_text("no \udcff", is_error=True)

    assert declare(tree)[1]["outputSchema"]["type"] == "object"
    assert call(tree).structured == {"branches": []}
    assert "outputSchema" not in declare(days)[1] | declare(either)[1]
    assert call(days) == Result.from_text('[{"when":"2000-01-02"}]')
    assert call(either) == Result.from_text("no \ufffd", is_error=True)


def test_numbers_and_text_come_back_as_they_were() -> None:
    def echo(value: Any) -> dict[str, Any]:
        return {"value": value}

    def names() -> list[str]:
        return [os.fsdecode(b"a\xff")]

    value = [2**80 + 1, -(2**63) - 1, 0.1, 1e308, "\x00\u2028\U0001f600", None]
    result = call(echo, value=value)
    assert result.structured == json.loads(result.text) == {"value": value}
    assert call(names).text == '["a\ufffd"]'


@pytest.mark.parametrize("value", NOT_FINITE)
def test_a_result_never_has_null_for_a_number(value: object) -> None:
    def measure() -> Any:
        return value

    with pytest.raises(PluginError, match=r"INVALID_RESULT.*NaN"):
        call(measure)


@pytest.mark.parametrize("value", [*NOT_FINITE, SecretStr("a"), {"a": [Reading(key=SecretStr("a"))]}])
def test_what_json_would_lose_is_not_stored(value: object) -> None:
    async def store(ctx: Context, update: bool) -> None:
        await (ctx.storage.update("a", object, lambda _: value) if update else ctx.storage.put_json("a", value))

    for update in (False, True):
        with pytest.raises(PluginError, match=r"INVALID_ARGUMENT.*stored"):
            call(store, update=update)


def test_a_stored_model_reads_back() -> None:
    async def store(ctx: Context) -> bool:
        await ctx.storage.put_json("a", Reading(value=1.5))
        return await ctx.storage.get_json("a", Reading) == Reading(value=1.5)

    assert call(store).text == "true"


def test_a_plain_function_that_raises_stop_iteration_ends() -> None:
    threads = Threads()
    with pytest.raises(RuntimeError, match="StopIteration"):
        asyncio.run(asyncio.wait_for(threads.run("ada", iter([0][:0]).__next__), 60))
    threads.close()


def test_mistakes_are_found_where_they_are_declared() -> None:
    class NoDefault(BaseModel):
        key: str

    def variadic(*names: str) -> None:
        pass

    plugin, _ = declare(repeat)
    mistakes: dict[str, Callable[[], object]] = {
        "with a type hint": lambda: declare(lambda name: name),
        "must be a named one": lambda: declare(variadic),
        "already has a tool named t": lambda: plugin.tool(name="t")(repeat),
        "key need defaults": lambda: plugin.settings(NoDefault),
        "takes a list": lambda: plugin.guard("g", tools="exec"),
        "async def": lambda: plugin.on_start(repeat),  # type: ignore[arg-type]
    }
    for message, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=message):
            mistake()


def test_every_process_has_the_same_manifest() -> None:
    def manifest(seed: str) -> bytes:
        command = [sys.executable, "-c", "import fixture; print(fixture.plugin._manifest)"]
        return subprocess.check_output(command, cwd=Path(__file__).parent, env=os.environ | {"PYTHONHASHSEED": seed})

    assert manifest("1") == manifest("2")
