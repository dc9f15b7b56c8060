"""What type hints and decorators become."""

import json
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
from pydantic import BaseModel, Field

from nexusd import Plugin, PluginError, Result
from nexusd.testing import Host


class Tree(BaseModel):
    branches: list["Tree"] = []


@dataclass
class Day:
    when: date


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

    def days() -> list[Day]:
        return [Day(date(2000, 1, 2))]

    def either() -> Tree | Result:
        return Result.from_text("no \udcff", is_error=True)

    assert declare(tree)[1]["outputSchema"]["type"] == "object"
    assert call(tree).structured == {"branches": []}
    assert "outputSchema" not in declare(days)[1] | declare(either)[1]
    assert call(days) == Result.from_text('[{"when":"2000-01-02"}]')
    assert call(either) == Result.from_text("no ?", is_error=True)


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
