import json
import logging
import secrets
import traceback

from ._errors import PluginError

_LEVELS = {logging.DEBUG: "debug", logging.WARNING: "warn", logging.ERROR: "error", logging.CRITICAL: "error"}


class _Formatter(logging.Formatter):
    """Writes each line as JSON, by which the broker keeps its level."""

    def format(self, record: logging.LogRecord) -> str:
        level = _LEVELS.get(record.levelno, "info")
        lines = filter(None, super().format(record).splitlines())
        return "\n".join(json.dumps({"level": level, "msg": line}, ensure_ascii=False) for line in lines)


def log_to_broker() -> None:
    """Does nothing if the plugin has set up logging itself."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])


def unexpected(plugin: str, error: BaseException) -> PluginError:
    """Logs where an exception came from. Its text stays out of the log, since it often quotes an argument."""
    error_id = "err_" + secrets.token_hex(6)
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("nexusd").error("%s: a handler raised %s\n%s", error_id, type(error).__name__, frames)
    return PluginError(
        "INTERNAL",
        f"The plugin {plugin} failed unexpectedly, and may have done part of its work. "
        f"The log has the cause under {error_id}.",
    )
