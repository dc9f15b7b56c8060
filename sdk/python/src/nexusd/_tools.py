import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, get_args, get_type_hints

from pydantic import ConfigDict, TypeAdapter, ValidationError, create_model
from pydantic_core import from_json

from ._context import Context
from ._contract import all_finite, encode
from ._errors import PluginError, invalid
from ._result import Result
from ._schema import schema_of
from ._threads import Threads

# A parameter may be named like an attribute of BaseModel, such as "json" or "copy", which a field may not.
_FIELD_PREFIX = "argument_"


class Tool:
    """A function, with the schemas that its type hints give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._context_names: list[str] = []
        hints = get_type_hints(function, include_extras=True)
        fields: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            if name not in hints or parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise TypeError(f"the parameter {name} of {function.__name__} must be a named one with a type hint")
            if hints[name] is Context:
                self._context_names.append(name)
            else:
                default = ... if parameter.default is parameter.empty else parameter.default
                fields[_FIELD_PREFIX + name] = (hints[name], default)
        config = ConfigDict(extra="forbid", alias_generator=lambda name: name.removeprefix(_FIELD_PREFIX))
        self._input = TypeAdapter(create_model("Arguments", __config__=config, **fields))
        returns = hints.get("return", Any)
        self._output: TypeAdapter[Any] = TypeAdapter(Any if Result in (returns, *get_args(returns)) else returns)

    def schemas(self) -> dict[str, Any]:
        output = schema_of(self._output, "serialization")
        described = output.get("type") == "object" and "properties" in output
        return {"inputSchema": schema_of(self._input)} | ({"outputSchema": output} if described else {})

    async def call(self, ctx: Context, arguments: bytes, threads: Threads) -> Result:
        try:
            # Strictly, so that the function gets the values that the guards and whoever approved have seen.
            parsed = self._input.validate_json(arguments or b"{}", strict=True)
        except ValidationError as error:
            raise invalid("The arguments do not fit the tool", error) from None
        if not all_finite(from_json(arguments or b"{}")):
            raise PluginError("INVALID_ARGUMENT", "The arguments do not fit the tool: a number is too large.")
        values = {name.removeprefix(_FIELD_PREFIX): value for name, value in parsed}
        call = partial(self._function, **values, **dict.fromkeys(self._context_names, ctx))
        returned = call() if inspect.iscoroutinefunction(self._function) else await threads.run(ctx.caller.id, call)
        return self._result_of(await returned if inspect.isawaitable(returned) else returned)

    def _result_of(self, value: object) -> Result:
        if isinstance(value, Result):
            return value
        if isinstance(value, str):
            return Result.from_text(value)
        plain = self._output.dump_python(value, mode="json", by_alias=True, warnings="error")
        if not all_finite(value):
            raise PluginError("INVALID_RESULT", "The tool's result has NaN or infinity, which JSON cannot carry.")
        if plain is None:
            return Result()
        return Result.from_text(encode(plain).decode(), structured=plain if isinstance(plain, dict) else None)
