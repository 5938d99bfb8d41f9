"""Blocking work that must not wait in the loop's thread pool, behind prompts and images."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def on_own_thread(work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
    pool = ThreadPoolExecutor(1, thread_name_prefix="update")
    try:
        return asyncio.wrap_future(pool.submit(work, *arguments))
    finally:
        pool.shutdown(wait=False)
