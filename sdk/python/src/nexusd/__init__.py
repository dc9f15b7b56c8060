"""The SDK for Nexusd plugins. docs/reference/python-sdk.md in Nexusd's source describes it.

Describe a plugin with `Plugin` and its decorators, and then call `Plugin.serve`. `nexusd.testing` runs one in tests.
"""

from ._context import FIRST_USER, Caller, Context, Node, User
from ._errors import PluginError
from ._events import Event
from ._guards import Allow, AskOwner, Call, Change, Guard, Refuse, Verdict
from ._plugin import Plugin
from ._result import Result
from ._settings import Settings
from ._storage import Check, Delete, Entry, Put, Storage

__all__ = [
    "FIRST_USER",
    "Allow",
    "AskOwner",
    "Call",
    "Caller",
    "Change",
    "Check",
    "Context",
    "Delete",
    "Entry",
    "Event",
    "Guard",
    "Node",
    "Plugin",
    "PluginError",
    "Put",
    "Refuse",
    "Result",
    "Settings",
    "Storage",
    "User",
    "Verdict",
]
