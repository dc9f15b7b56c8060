"""The per-user plugin that both these tests and the broker's end-to-end tests run."""

from nexusd import Context, Delete, Plugin, PluginError, Put

plugin = Plugin("diary", per_user=True)
plugin.event_type("written", "A page was written.")
at_start: list[str] = []


@plugin.migration
async def rename(ctx: Context) -> None:
    if old := await ctx.storage.get("old"):
        await ctx.storage.apply(Put("page", old.value), Delete("old"))


@plugin.on_start
async def read_for_nobody(ctx: Context) -> None:
    try:
        await ctx.storage.get("page")
    except PluginError as error:
        at_start[:] = [error.code]


@plugin.tool(read_only=True)
async def diary_who(ctx: Context) -> str:
    user = ctx.caller.user
    assert user is not None
    return f"{user.name} {user.role} of {[each.name for each in await ctx.users()]} after {at_start}"


@plugin.tool()
async def diary_write(ctx: Context, text: str) -> None:
    await ctx.storage.apply(Put("page", text.encode()))
    await ctx.publish("written", "A page was written.")


@plugin.tool(read_only=True)
async def diary_read(ctx: Context, user_id: str | None = None) -> str:
    storage = (ctx if user_id is None else ctx.for_user(user_id)).storage
    return str([entry.value.decode() async for entry in storage.scan()])


@plugin.tool()
async def diary_give(ctx: Context, user_id: str) -> None:
    if page := await ctx.storage.get("page"):
        await ctx.storage.apply(Delete("page"), Put("page", page.value, user_id=user_id))


if __name__ == "__main__":
    plugin.serve()
