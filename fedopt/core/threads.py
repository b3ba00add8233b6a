"""Spreads work over cores as threads that each run torch on few cores of their own."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch

from fedopt.core.cores import usable_cores

Job = TypeVar("Job")
Done = TypeVar("Done")
# `map`, perhaps on several cores.
ParallelMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]


def keep_freed_memory() -> None:
    """glibc returns freed memory to the system, and faults it in again at the next step, unless it has seen a
    large block freed. That cost a third of a convolutional network's time. 32 MiB is the most that counts."""
    torch.empty(31 << 20, dtype=torch.uint8)


class Workers:
    """A thread for each job. torch's own pool would idle on small operations."""

    def __init__(self, device: torch.device, jobs: int, wide: bool = True, cores: int | None = None) -> None:
        """`jobs` is how many are expected at a time. If `wide`, each may use several of the `cores`.

        Until `close`, torch's own thread count is lowered.
        """
        self._threads, cores = torch.get_num_threads(), cores or usable_cores()
        self.count = max(1, min(cores, jobs)) if device.type == "cpu" else 1
        torch.set_num_threads(cores // self.count if wide or self.count == 1 else 1)
        # A new thread takes torch's thread count only once it asks for it, and BLAS rounds by that count.
        pool = ThreadPoolExecutor(self.count, "fedopt-worker", initializer=torch.get_num_threads)
        self._pool = pool if self.count > 1 else None

    def map(self, work: Callable[[Job], Done], jobs: Iterable[Job]) -> Iterator[Done]:
        """Results in the order of `jobs`. Only a few run ahead of the reader, which bounds memory."""
        if self._pool is None:
            yield from map(work, jobs)
            return
        running: deque[Future[Done]] = deque()
        try:
            for job in jobs:
                running.append(self._pool.submit(work, job))
                if len(running) > 3 * self.count:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except Exception:  # the reader may then rely on nothing running
            wait([future for future in running if not future.cancel()])
            raise

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        torch.set_num_threads(self._threads)
