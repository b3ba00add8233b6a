"""Hands jobs to worker processes, replaces the workers that die, and repeats their jobs.

The libraries' pools do not fit. In `concurrent.futures` and loky one dead worker fails every job, and a job
that Ray retries waits for its own actor, even if the cluster has no room to restart it.
"""

from __future__ import annotations

import itertools
import logging
import multiprocessing
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from fedopt.core.errors import RunError

log = logging.getLogger(__name__)

STARTS_PER_WORKER = 3  # so many may fail in a row


class WorkerDiedError(Exception):
    """Its message says why, as far as that is known."""


class Lost(NamedTuple):
    """In place of the result of a job whose every attempt ended in the worker's death."""

    reason: str


@dataclass(eq=False)
class _QueuedJob:
    number: int
    payload: Any
    deaths: int = 0
    done: bool = False
    result: Any = None


class JobQueue(ABC):
    """A subclass says how its workers start and talk. A future is whatever its `_wait` can wait for."""

    attempts: ClassVar[int]  # for each job
    size: int  # the number of workers

    def __init__(self) -> None:
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, _QueuedJob | None]] = {}  # by future; no job while a worker starts
        self._unsent: deque[_QueuedJob] = deque()
        self._failed_starts = 0

    @abstractmethod
    def _start_worker(self) -> tuple[Any, Any]:
        """A new worker, and a future that is ready once it can take a job."""

    @abstractmethod
    def _submit(self, worker: Any, payload: Any) -> Any:
        """Send a job to an idle worker, and return a future."""

    @abstractmethod
    def _wait(self, futures: list[Any]) -> Any:
        """The first of these futures to be ready."""

    @abstractmethod
    def _receive(self, worker: Any, future: Any, starting: bool) -> Any:
        """A ready future's value. Raises WorkerDiedError after cleaning up a dead worker."""

    def _dispatch(self, payloads: Iterable[Any], ordered: bool) -> Iterator[tuple[int, Any]]:
        """Each job's index, with its result or `Lost`. Only a few jobs run ahead of the reader."""
        remaining, unread = enumerate(payloads), list[_QueuedJob]()
        while True:
            for number, payload in itertools.islice(remaining, 2 * self.size - len(unread)):
                unread.append(_QueuedJob(number, payload))
                self._unsent.append(unread[-1])
            while self._unsent and self._idle:
                worker, job = self._idle.pop(), self._unsent.popleft()
                self._busy[self._submit(worker, job.payload)] = worker, job
            if not unread:
                return
            if finished := next((job for job in (unread[:1] if ordered else unread) if job.done), None):
                unread.remove(finished)
                yield finished.number, finished.result
            else:
                self._collect()

    def _add_workers(self, count: int) -> None:
        for _ in range(count):
            worker, started = self._start_worker()
            self._busy[started] = worker, None

    def _collect(self) -> None:
        """Wait until one worker has started, finished its job or died."""
        future = self._wait(list(self._busy))
        worker, job = self._busy.pop(future)
        try:
            result = self._receive(worker, future, starting=job is None)
        except WorkerDiedError as death:
            self._replace_worker(job, str(death))
            return
        self._idle.append(worker)
        if job:
            job.done, job.result = True, result
        else:
            self._failed_starts = 0

    def _replace_worker(self, job: _QueuedJob | None, reason: str) -> None:
        if job is None:
            self._failed_starts += 1
            if self._failed_starts >= STARTS_PER_WORKER * self.size:
                raise RunError(f"workers die as they start; each needs fedopt installed. The last: {reason}")
        else:
            job.deaths += 1
            if job.deaths < self.attempts:
                log.warning("a worker was lost; its work is done again")
                self._unsent.appendleft(job)
            else:
                repeated = f"{job.deaths} workers died on the same job. The last: " if job.deaths > 1 else ""
                job.done, job.result = True, Lost(repeated + reason)
        self._add_workers(1)


def exit_with_parent() -> None:
    """Call this in a worker process, so that it ends even if its parent is killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
