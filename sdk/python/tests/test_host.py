"""The fixture on the host in memory. The broker's end-to-end tests expect the same of it."""

from collections.abc import Iterator

import pytest
from fixture import plugin

from nexusd import Allow, AskOwner, Call, Caller, Change, Context, Event, Node, Plugin, PluginError, Refuse, Result
from nexusd.testing import Host

PROD = Node(name="pi", tags=("prod",))


@pytest.fixture
def host() -> Iterator[Host]:
    with Host(plugin, nodes=[PROD], tools={"echo": lambda arguments: Result(structured=arguments)}) as started:
        yield started


def test_the_services_keep_the_brokers_rules(host: Host) -> None:
    assert host.call("exercise").text == "exercised"


def test_a_caller_gets_only_what_it_may_use(host: Host) -> None:
    reader = Caller(name="ada", read_only=True, permissions=("undeclared",))
    assert host.call("whoami", caller=reader).structured == {"kind": "token", "name": "ada", "permissions": []}
    for tool, code in [("count", "UNKNOWN_TOOL"), ("show_settings", "UNKNOWN_TOOL"), ("write_anyway", "FORBIDDEN")]:
        with pytest.raises(PluginError, match=code):
            host.call(tool, caller=reader)
    assert host.call("show_settings", caller=Caller(permissions=("secrets",))).text == "10 None"


def test_settings_change_or_are_refused_whole(host: Host) -> None:
    host.configure({"keep": 2, "key": "hunter2"})
    refused: list[dict[str, object]] = [{"keep": 0, "key": "other"}, {"key": ["hunter3"]}, {"unknown": 1}]
    refused.append({"keep": "2"})
    for changes in refused:
        with pytest.raises(PluginError, match="INVALID_ARGUMENT") as failure:
            host.configure(changes)
        assert "hunter" not in failure.value.message
    host.configure({"keep": None})
    assert host.call("show_settings").text == "10 hunter2"


def test_a_tool_reaches_the_fleet(host: Host) -> None:
    assert host.call("relay", {"node": "pi"}).structured == {"node_id": "pi", "nodes": ["pi"]}
    assert host.progress == [{"progress": 1, "total": 2, "message": "halfway"}]
    assert host.audited == [("relayed", "pi")]


def test_a_call_has_no_trace_by_default(host: Host) -> None:
    assert host.call("trace").structured == {}


def test_events_are_published_and_heard(host: Host) -> None:
    assert host.call("ring") == Result()
    host.deliver(Event("node.offline", "Not for this plugin."))
    assert "heard" not in host.stored
    host.deliver(*host.published)
    assert host.stored["heard"] == b'["snake.rang","It rang.","/bell",{"times":"2"},true]'


def test_only_older_data_is_migrated() -> None:
    for stored_format, count in [(0, "8"), (None, "1")]:
        with Host(plugin, stored={"old-count": b"7"}, stored_format=stored_format) as host:
            assert host.stored["started"] == b"true"
            assert host.call("count").text == count


def test_background_work_acts_as_the_plugin(host: Host) -> None:
    host.run_background(until=lambda: "background" in host.stored)
    assert host.stored["background"] == b'"plugin"'


def test_a_guard_judges_the_calls_that_it_watches(host: Host) -> None:
    for say, verdict in {
        "ls": Allow(),
        "rm": Refuse("ada may not remove on pi."),
        "reboot": AskOwner("It would reboot.", {"say": "reboot gently"}),
        "hi": Change({"say": "hello"}),
    }.items():
        assert host.judge("careful", Call("Echo2", {"say": say}, node=PROD, caller=Caller(name="ada"))) == verdict
    for unwatched in [Call("echo"), Call("echo", node=Node(name="prod")), Call("other", node=PROD)]:
        assert host.judge("careful", unwatched) is None
    masked = host.judge("careful", Call("echo", node=PROD, result={"content": ["hunter2"]}))
    assert masked == Change({"content": [{"type": "text", "text": "masked"}]})


def test_a_handlers_exception_reaches_the_test(host: Host) -> None:
    with pytest.raises(KeyError, match="details"):
        host.call("misbehave", {"how": "raise", "text": "details"})


def test_a_context_ends_with_its_handler() -> None:
    keeper = Plugin("keeper")
    kept: list[Context] = []

    @keeper.tool()
    async def use_the_first(ctx: Context) -> None:
        kept.append(ctx)
        await kept[0].storage.get("a")

    with Host(keeper) as host:
        host.call("use_the_first")
        with pytest.raises(PluginError, match="FORBIDDEN"):
            host.call("use_the_first")


def test_a_guard_without_a_verdict_fails() -> None:
    forgetful = Plugin("forgetful")

    async def forget(ctx: Context, call: Call) -> None:
        pass

    forgetful.guard("all").before(forget)  # type: ignore[arg-type]
    with Host(forgetful) as host, pytest.raises(PluginError, match="INVALID_RESULT"):
        host.judge("all", Call("any"))


def test_a_plugin_that_the_broker_would_refuse_does_not_start() -> None:
    idle = Plugin("idle")
    idle.guard("unused")
    for refused in [Plugin("Capitals"), idle]:
        with pytest.raises(PluginError, match="INVALID_ARGUMENT"), Host(refused):
            pass
