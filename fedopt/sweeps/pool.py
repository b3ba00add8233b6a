"""Local worker processes for a study's runs. They never outlive the sweep."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

import torch

from fedopt.core.cores import can_fork, usable_cores
from fedopt.executors.job_queue import JobQueue, WorkerDiedError, exit_with_parent
from fedopt.executors.pickling import Packed, UserModules, pack_input
from fedopt.sweeps.job import Outcomes, RunJob, parts_of, register, run_job
from fedopt.sweeps.records import RunOutcome

SECONDS_TO_CHECKPOINT = 20


class ProcessPool(JobQueue):
    """A worker, and also its future, is our end of a pipe to its process.

    Args:
        workers: the most cores to use. None means all.
        runs: the size of the whole study, so that a restart gives each run as many threads.
        gpus: the numbers of the accelerators to spread the workers over.
    """

    attempts = 1  # a failed run is tried again when the sweep is restarted

    def __init__(self, workers: int | None, runs: int, gpus: Sequence[int]) -> None:
        super().__init__()
        self._gpus = gpus
        cores = workers or usable_cores()
        self.size = min(workers or len(gpus) or cores, runs)
        self._threads = max(1, cores // self.size)
        self._forks = can_fork()  # a fork shares the imports, the jobs and the loaded data
        self._context: Any = multiprocessing.get_context("fork" if self._forks else "spawn")
        self._processes: dict[Connection, tuple[int, Any]] = {}  # each with its slot, which picks its GPU

    def run_jobs(self, jobs: Sequence[RunJob]) -> Outcomes:
        """Each job's index and outcome, as they finish. The workers end with the generator."""
        self._jobs = jobs
        if not self._forks:
            state = jobs, parts_of(jobs), torch.get_default_dtype()
            self._spawn_state = UserModules(), pack_input(state, on_cpu=False)
        try:
            self._add_workers(min(self.size, len(jobs)))
            yield from self._dispatch(range(len(jobs)), ordered=False)
        finally:
            self._stop_workers()

    def _start_worker(self) -> tuple[Connection, Connection]:
        slot = min(set(range(self.size)) - {slot for slot, _ in self._processes.values()})
        ours, theirs = self._context.Pipe()
        gpu = self._gpus[slot % len(self._gpus)] if self._gpus else None
        inherited = self._jobs if self._forks else None
        process = self._context.Process(target=_serve, args=(theirs, inherited, self._threads, gpu))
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
        self._processes[ours] = slot, process
        return ours, ours if self._forks else self._submit(ours, self._spawn_state)

    def _submit(self, worker: Connection, payload: Any) -> Connection:
        with suppress(ConnectionError):  # `_receive` reports a worker that has died
            worker.send(payload)
        return worker

    def _wait(self, futures: list[Any]) -> Any:
        # A signal that reaches another thread does not end the wait, and is handled only after it.
        while not (ready := wait(futures, timeout=0.2)):
            pass
        return ready[0]

    def _receive(self, worker: Connection, future: Connection, starting: bool) -> RunOutcome | None:
        try:
            return worker.recv()
        except (EOFError, ConnectionError):
            status = self._kill(worker)
            hint = "; if memory ran out, use fewer workers" if status == -9 else ""
            raise WorkerDiedError(f"its process ended with status {status}{hint}") from None

    def _stop_workers(self) -> None:
        """Runs that are under way save a checkpoint first."""
        self._idle, self._busy = [], {}
        try:
            for _, process in self._processes.values():
                process.terminate()
            for _, process in self._processes.values():
                process.join(SECONDS_TO_CHECKPOINT)
        finally:
            for worker in list(self._processes):
                self._kill(worker)

    def _kill(self, worker: Connection) -> int:
        _, process = self._processes.pop(worker)
        process.kill()
        process.join()
        worker.close()
        return process.exitcode


def _serve(pipe: Connection, jobs: Sequence[RunJob] | None, threads: int, gpu: int | None) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sweep passes Ctrl-C on, once
    exit_with_parent()
    try:
        signal.signal(signal.SIGTERM, _stop)
        torch.set_num_threads(threads)
        if jobs is None:
            jobs = _set_up_spawned(gpu, *pipe.recv())
        pipe.send(None)
        while True:
            pipe.send(run_job(jobs[pipe.recv()]))
    except (KeyboardInterrupt, EOFError, ConnectionError):
        os._exit(0)  # the exit handlers that a fork inherits are not ours to run


def _set_up_spawned(gpu: int | None, modules: UserModules, state: Packed) -> Sequence[RunJob]:
    """Restore what a fork would have inherited."""
    modules.install()
    if gpu is not None:
        torch.accelerator.set_device_index(gpu)
    jobs, parts, dtype = state.open()
    register(parts)
    torch.set_default_dtype(dtype)
    return jobs


def _stop(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
