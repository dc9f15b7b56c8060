from dataclasses import dataclass, field
from datetime import UTC, datetime

from ._pb import plugin_pb2 as pb


@dataclass(frozen=True)
class Event:
    """Something that has happened in the broker or in a plugin."""

    type: str
    text: str
    """One line for a person. Users and nodes choose parts of it, so never treat it as markup."""
    path: str = ""
    """A page behind the public URL that has more."""
    details: dict[str, str] = field(default_factory=dict)
    plugin: str = ""
    """The plugin that published it, or empty for the broker."""
    id: str = ""
    """It stays the same if the event is delivered again."""
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    private_to: str = ""
    """If this is set, show the event to nobody but the user with this id."""


def event_of(event: pb.Event) -> Event:
    time = datetime.fromtimestamp(event.unix_millis / 1000, UTC)
    details = dict(event.details)
    return Event(event.type, event.text, event.path, details, event.plugin, event.id, time, event.private_to)
