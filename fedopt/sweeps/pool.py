"""Worker processes that play a study's runs, and never outlive the sweep."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

import torch

from fedopt.config.resolve import resolve
from fedopt.core.cores import can_fork, usable_cores
from fedopt.core.errors import InputError, describe
from fedopt.core.parts import Part
from fedopt.executors.pickling import Parcel, UserModules, pack
from fedopt.sweeps.job import Job, play, record
from fedopt.sweeps.records import Outcome

SECONDS_TO_CHECKPOINT = 20


@runtime_checkable
class PlaysRuns(Protocol):
    """An `executor` with this method takes whole runs of a sweep, in place of the local processes."""

    def play_runs(self, jobs: Sequence[Job], workers: int | None) -> Iterator[tuple[Job, Outcome]]:
        """Call `fedopt.sweeps.job.play` on each job somewhere, and leave its files in `job.folder` here."""


class Pool:
    """`concurrent.futures` would fail every run when one worker dies, and cannot stop a running job."""

    def __init__(self, workers: int | None, runs: int, gpus: Sequence[int]) -> None:
        """`runs` is the size of the whole study, so that a restart gives each run as many threads."""
        self._gpus = gpus
        cores = workers or usable_cores()
        self.size = min(workers or len(gpus) or cores, runs)
        self._threads = max(1, cores // self.size)
        self._forks = can_fork()  # a fork shares the imports, the jobs and the loaded data
        self._context: Any = multiprocessing.get_context("fork" if self._forks else "spawn")
        self._workers: dict[Connection, tuple[int, Any]] = {}

    def play_runs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, Outcome]]:
        shipment = None if self._forks else _shipment(jobs)
        waiting = deque(range(len(jobs)))
        running: dict[Any, int] = {}
        while waiting or running:
            while waiting and len(running) < self.size:
                idle = next((line for line in self._workers if line not in running), None)
                line = idle or self._start(jobs if self._forks else None)
                running[line] = waiting.popleft()
                with suppress(ConnectionError):  # `_receive` reports a worker that has died
                    if shipment and not idle:
                        line.send(shipment)
                    line.send(running[line])
            # A signal that reaches another thread does not end the wait, and is handled only after it.
            for ready in wait(list(running), timeout=0.2):
                job = jobs[running.pop(ready)]
                yield job, self._receive(ready, job)
        self.close()

    def close(self) -> None:
        """Runs that are under way save a checkpoint first."""
        try:
            for _, process in self._workers.values():
                process.terminate()
            for _, process in self._workers.values():
                process.join(SECONDS_TO_CHECKPOINT)
        finally:
            for line in list(self._workers):
                self._bury(line)

    def _start(self, jobs: Sequence[Job] | None) -> Connection:
        slot = min(set(range(self.size)) - {slot for slot, _ in self._workers.values()})
        ours, theirs = self._context.Pipe()
        gpu = self._gpus[slot % len(self._gpus)] if self._gpus else None
        process = self._context.Process(target=_serve, args=(theirs, jobs, self._threads, gpu))
        main = sys.modules["__main__"]
        try:
            if not self._forks:  # or the worker would run the user's script again, and with it the sweep
                sys.modules["__main__"] = ModuleType("__main__")
            # OpenMP hangs in the fork of a thread that has used it, so a fresh thread forks.
            with ThreadPoolExecutor(1) as starter:
                starter.submit(process.start).result()
        finally:
            sys.modules["__main__"] = main
        theirs.close()
        self._workers[ours] = slot, process
        return ours

    def _receive(self, line: Any, job: Job) -> Outcome:
        try:
            return line.recv()
        except (EOFError, ConnectionError):
            status = self._bury(line)
            hint = "; if memory ran out, use fewer workers" if status == -9 else ""
            return record(job, Outcome("failed", f"its process ended with status {status}{hint}"))

    def _bury(self, line: Connection) -> int:
        _, process = self._workers.pop(line)
        process.kill()
        process.join()
        line.close()
        return process.exitcode


def _shipment(jobs: Sequence[Job]) -> tuple[UserModules, Parcel]:
    """What a fork would inherit."""
    try:
        return UserModules(), pack((jobs, parts_of(jobs), torch.get_default_dtype()), on_cpu=False)
    except Exception as error:
        raise InputError(f"the model, loss or data cannot be sent to workers: {describe(error)}") from error


def _unpack(modules: UserModules, parcel: Parcel, gpu: int | None) -> Sequence[Job]:
    modules.install()
    if gpu is not None:
        torch.accelerator.set_device_index(gpu)
    jobs, parts, dtype = parcel.open()
    register(parts)
    torch.set_default_dtype(dtype)
    return jobs


def parts_of(jobs: Sequence[Job]) -> set[type[Part]]:
    configs = (resolve(job.settings, job.folder) for job in jobs)
    return {type(part) for config in configs for part in config.walk() if isinstance(part, Part)}


def register(parts: set[type[Part]]) -> None:
    """A class from a script or a notebook arrives as a copy, which no name leads to."""
    for part in parts:
        part.registered()[part.name] = part


def _serve(line: Connection, jobs: Sequence[Job] | None, threads: int, gpu: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep passes Ctrl-C on, once
    signal.signal(signal.SIGTERM, _stop)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    try:
        if jobs is None:
            modules, parcel = line.recv()
            jobs = _unpack(modules, parcel, gpu)
        while True:
            line.send(play(jobs[line.recv()]))
    except (KeyboardInterrupt, EOFError, ConnectionError):
        os._exit(0)  # the exit handlers that a fork inherits are not ours to run


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
