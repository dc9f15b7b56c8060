import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

THREADS = 64


def _call(function: Callable[[], T]) -> T:
    try:
        return function()
    except StopIteration as error:  # a future cannot carry it, and in Python 3.11 would never end
        raise RuntimeError("the tool raised StopIteration").with_traceback(error.__traceback__) from error


class Threads:
    """Runs plain functions away from the event loop, which must keep answering. One caller gets half of the threads."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "tool")
        self._shares: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()

    async def run(self, caller: str, function: Callable[[], T]) -> T:
        share = self._shares.setdefault(caller, asyncio.Semaphore(THREADS // 2))
        await share.acquire()
        loop = asyncio.get_running_loop()
        work = self._pool.submit(copy_context().run, _call, function)
        # A thread cannot be cancelled, so it counts until it ends.
        work.add_done_callback(lambda _: loop.call_soon_threadsafe(share.release))
        return await asyncio.wrap_future(work)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
