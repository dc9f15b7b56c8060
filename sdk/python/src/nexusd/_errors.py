from pydantic import ValidationError

_NAMED_PROBLEMS = 10


class PluginError(Exception):
    """A failure with a code such as NOT_FOUND. A handler's caller sees both parts. The broker's services raise it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def invalid(what: str, error: ValidationError) -> PluginError:
    """Names what is wrong without quoting a value, which may be a secret."""
    problems = [
        ": ".join(filter(None, [".".join(map(str, problem["loc"])), problem["msg"]]))
        for problem in error.errors()[:_NAMED_PROBLEMS]
    ]
    return PluginError("INVALID_ARGUMENT", f"{what}: {'; '.join(problems)}.")
