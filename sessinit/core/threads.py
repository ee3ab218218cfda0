"""A thread pool that also works after the main thread has ended, when Python's own takes no more work."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any


class Pool(ThreadPoolExecutor):
    def __init__(self, workers: int) -> None:
        super().__init__(workers, "sessinit")

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Future:
        try:
            return super().submit(function, *arguments, **keywords)
        except RuntimeError as error:
            if "interpreter shutdown" not in str(error):
                raise
        done: Future = Future()
        done.set_result(function(*arguments, **keywords))
        return done
