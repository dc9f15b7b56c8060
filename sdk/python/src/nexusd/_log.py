import concurrent.futures
import json
import logging
import os
import secrets
import sys
import traceback
from itertools import dropwhile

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


def coded(plugin: str, error: BaseException) -> PluginError:
    """Returns what the caller learns of a handler's exception, and logs one that has no code."""
    while isinstance(error, BaseExceptionGroup):  # from a TaskGroup, whose first failure has cancelled the rest
        error = error.exceptions[0]
    if isinstance(error, PluginError):
        return error
    error_id = "err_" + secrets.token_hex(6)
    # Its text stays out of the log, since it often quotes an argument.
    logging.getLogger("nexusd").error("%s: a handler raised %s\n%s", error_id, type(error).__name__, _trace(error))
    return PluginError(
        "INTERNAL",
        f"The plugin {plugin} failed unexpectedly, and may have done part of its work. "
        f"The log has the cause under {error_id}.",
    )


def _trace(error: BaseException) -> str:
    """Leaves out the frames that lead to the handler, and the long path of the plugin's folder."""
    frames = traceback.extract_tb(error.__traceback__)
    plumbing = (os.path.dirname(__file__) + os.sep, os.path.dirname(concurrent.futures.__file__))
    own = list(dropwhile(lambda frame: frame.filename.startswith(plumbing), frames))
    folder = os.path.dirname(os.path.abspath(sys.argv[0])) + os.sep
    return "".join(traceback.format_list(own or frames)).replace(f'File "{folder}', 'File "')
