"""Several builds at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed, wait
from typing import TypeVar

from opbuild.jit import job_slots, process

Item = TypeVar("Item")
Result = TypeVar("Result")


def run_all(work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """The results in order. The first error, or Ctrl-C, cancels what has not begun."""
    job_slots.release()
    with ThreadPoolExecutor(job_slots.job_count(), "opbuild") as pool:
        futures = []
        try:
            for item in items:
                futures.append(pool.submit(work, item))
            for future in as_completed(futures):
                future.result()
        except BaseException as error:
            begun = [future for future in futures if not future.cancel()]
            while not isinstance(error, Exception) and wait(begun, 0.05).not_done:
                process.stop_all()
            raise
    return [future.result() for future in futures]
