from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode, JsonSchemaValue
from pydantic_core import core_schema


class _Generator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: object) -> bool:
        return False  # it would repeat the name, in every model's context

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        # The console and "nexusd plugin config" read a setting's "type", and do not look into "anyOf".
        inner = self.generate_inner(schema["schema"])
        if isinstance(inner.get("type"), str) and not inner.keys() & {"enum", "const"}:
            return {**inner, "type": [inner["type"], "null"]}
        return super().nullable_schema(schema)


def schema_of(adapter: TypeAdapter[Any], mode: JsonSchemaMode = "validation") -> dict[str, Any]:
    schema = adapter.json_schema(mode=mode, schema_generator=_Generator)
    if reference := schema.pop("$ref", None):  # a recursive model, whose type must still show at the top
        schema |= schema["$defs"][reference.rpartition("/")[2]]
    schema.pop("title", None)
    return schema
