"""The per-user plugin on the host in memory. The broker's end-to-end tests expect the same of it."""

from collections.abc import Iterator

import pytest
from diary import plugin

from nexusd import FIRST_USER, Caller, Context, Plugin, PluginError, User
from nexusd.testing import Host

ADA = User("user_ada", "ada")
AUDITOR = User("user_di", "di", "auditor")
ADAS = Caller(user=ADA)


@pytest.fixture
def host() -> Iterator[Host]:
    with Host(plugin, users=[ADA, AUDITOR], stored={"old": b"earlier"}, stored_format=0) as started:
        yield started


def test_a_plugin_knows_the_callers_user(host: Host) -> None:
    assert host.call("diary_who", caller=ADAS).text == "ada member of ['ada', 'admin', 'di'] after ['FORBIDDEN']"
    assert host.call("diary_who").text.startswith("admin admin ")


def test_each_user_has_their_own_storage_and_events(host: Host) -> None:
    host.call("diary_write", {"text": "hers"}, caller=ADAS)
    assert (host.stored, host.stored_for(ADA.id)) == ({"page": b"earlier"}, {"page": b"hers"})
    assert [event.private_to for event in host.published] == [ADA.id]
    assert host.call("diary_read", {"user_id": ADA.id}).text == "['hers']"
    host.call("diary_give", {"user_id": FIRST_USER}, caller=ADAS)
    assert (host.stored, host.stored_for(ADA.id)) == ({"page": b"hers"}, {})


def test_only_a_users_own_credentials_reach_it(host: Host) -> None:
    for caller in [Caller(user=ADA, delegated=True), Caller(user=AUDITOR), Caller("plugin")]:
        with pytest.raises(PluginError, match="UNKNOWN_TOOL"):
            host.call("diary_read", caller=caller)


def test_a_removed_user_has_no_storage(host: Host) -> None:
    host.call("diary_write", {"text": "hers"}, caller=ADAS)
    host.remove_user(ADA.id)
    assert host.stored_for(ADA.id) == {}
    for user_id in [ADA.id, ""]:
        with pytest.raises(PluginError, match="UNKNOWN_USER"):
            host.call("diary_read", {"user_id": user_id})


def test_a_shared_plugin_has_no_storage_of_a_user() -> None:
    shared = Plugin("shared")

    @shared.tool()
    async def peek(ctx: Context) -> None:
        await ctx.for_user(FIRST_USER).storage.get("page")

    with Host(shared) as host, pytest.raises(PluginError, match="FORBIDDEN"):
        host.call("peek")
