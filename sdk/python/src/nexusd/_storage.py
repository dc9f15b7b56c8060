from collections.abc import AsyncIterator, Callable
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

from ._contract import Broker, all_finite, leaves
from ._errors import PluginError
from ._pb import plugin_pb2 as pb

T = TypeVar("T")

_FIRST_PAGE = 16  # many loops want only the first few
_MAX_PAGE = 1024


@dataclass(frozen=True)
class Entry:
    """A stored value. Its version rises with each write, and is never used again."""

    key: str
    value: bytes
    version: int


@dataclass(frozen=True)
class Put:
    """Stores a value, encrypted on disk if it is sealed. An `if_version` of zero demands that the key is absent."""

    key: str
    value: bytes
    _: KW_ONLY
    if_version: int | None = None
    sealed: bool = False
    user_id: str | None = None
    """In a per-user plugin, whose key it is, if not that of the storage's user. So for Delete and Check."""


@dataclass(frozen=True)
class Delete:
    """Removes a key, if it is there."""

    key: str
    _: KW_ONLY
    if_version: int | None = None
    user_id: str | None = None


@dataclass(frozen=True)
class Check:
    """Changes nothing, but demands that a key has this version."""

    key: str
    if_version: int
    _: KW_ONLY
    user_id: str | None = None


def named_user(user_id: str) -> str:
    """Replaces an empty id, which the broker would take to mean the caller."""
    return user_id or "nobody"


def _message(op: Put | Delete | Check, user_id: str) -> pb.Operation:
    if op.user_id is not None:
        user_id = named_user(op.user_id)
    if isinstance(op, Put):
        kind = pb.Operation.KIND_PUT_SEALED if op.sealed else pb.Operation.KIND_PUT
        return pb.Operation(kind=kind, key=op.key, value=op.value, if_version=op.if_version, user_id=user_id)
    kind = pb.Operation.KIND_DELETE if isinstance(op, Delete) else pb.Operation.KIND_CHECK
    return pb.Operation(kind=kind, key=op.key, if_version=op.if_version, user_id=user_id)


@lru_cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _encode(value: object) -> bytes:
    """Refuses what pydantic would silently store as something else."""
    encoded = _adapter(Any).dump_json(value, by_alias=True, round_trip=True)
    if not all_finite(value):
        raise PluginError("INVALID_ARGUMENT", "A value with NaN or infinity cannot be stored as JSON.")
    # A model may have a serializer that reveals its secret.
    if b'"**********"' in encoded and any(hasattr(leaf, "get_secret_value") for leaf in leaves(value)):
        raise PluginError(
            "INVALID_ARGUMENT", "A secret would be stored as asterisks. Store its value with Put(..., sealed=True)."
        )
    return encoded


def _decode(entry: Entry | None, kind: type[T]) -> T | None:
    return None if entry is None else cast(T, _adapter(cast(Any, kind)).validate_json(entry.value))


class Storage:
    """The plugin's own keys and values, or in a per-user plugin one user's. A read-only caller cannot write."""

    def __init__(self, broker: Broker, handle: int, user_id: str = "") -> None:
        self._broker = broker
        self._handle = handle
        self._user_id = user_id

    async def get(self, key: str) -> Entry | None:
        request = pb.GetRequest(handle=self._handle, key=key, user_id=self._user_id)
        try:
            entry = await self._broker.request("Get", request, pb.Entry)
        except PluginError as error:
            if error.code == "NOT_FOUND":
                return None
            raise
        return Entry(entry.key, entry.value, entry.version)

    async def scan(self, prefix: str = "", *, after: str = "", reverse: bool = False) -> AsyncIterator[Entry]:
        """Yields entries in the byte order of their keys. It reads a page at a time, so the loop may write."""
        request = pb.ScanRequest(
            handle=self._handle, prefix=prefix, after=after, reverse=reverse, limit=_FIRST_PAGE, user_id=self._user_id
        )
        while True:
            page = await self._broker.request("Scan", request, pb.ScanResponse)
            for entry in page.entries:
                request.after = entry.key
                yield Entry(entry.key, entry.value, entry.version)
            if not page.more:
                return
            request.limit = min(4 * request.limit, _MAX_PAGE)

    async def apply(self, *ops: Put | Delete | Check) -> int:
        """Makes all of the changes, on disk, or none: then with CONFLICT, if a version differs.

        Returns the version of the keys that it put.
        """
        batch = pb.Batch(handle=self._handle, operations=[_message(op, self._user_id) for op in ops])
        return (await self._broker.request("Apply", batch, pb.Applied)).version

    async def get_json(self, key: str, kind: type[T]) -> T | None:
        """Reads a value as any type that pydantic knows."""
        return _decode(await self.get(key), kind)

    async def put_json(self, key: str, value: object) -> None:
        await self.apply(Put(key, _encode(value)))

    async def update(self, key: str, kind: type[T], change: Callable[[T | None], T]) -> T:
        """Stores and returns what `change` makes of a JSON value. It runs again whenever another write came first."""
        while True:
            entry = await self.get(key)
            value = change(_decode(entry, kind))
            try:
                await self.apply(Put(key, _encode(value), if_version=entry.version if entry else 0))
            except PluginError as error:
                if error.code != "CONFLICT":
                    raise
            else:
                return value
