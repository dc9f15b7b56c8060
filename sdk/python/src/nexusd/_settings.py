from typing import Any, Generic, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from ._errors import invalid
from ._schema import schema_of

S = TypeVar("S", bound=BaseModel)


class Settings(Generic[S]):
    """What `Plugin.settings` returns. An admin's changes apply without a restart."""

    def __init__(self, model: type[S]) -> None:
        required = [name for name, field in model.model_fields.items() if field.is_required()]
        if required:
            raise TypeError(f"the settings {', '.join(required)} need defaults: the plugin starts before they are set")
        self._model = model
        self._current = model()

    def get(self) -> S:
        """Returns the current settings."""
        return self._current

    def _schema(self) -> dict[str, Any]:
        return schema_of(TypeAdapter(self._model))

    def _configure(self, values: bytes) -> None:
        self._current = self._parse(values)

    def _parse(self, values: bytes, *, strict: bool | None = None) -> S:
        try:
            # A setting that only an earlier version had must not keep this one from starting.
            return self._model.model_validate_json(values, extra="ignore", strict=strict)
        except ValidationError as error:
            raise invalid("The settings do not fit this plugin", error) from None
