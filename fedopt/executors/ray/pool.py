"""Ray workers that each hold one object, and redo the jobs of those that are lost."""

from __future__ import annotations

import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from fedopt.core.errors import FedoptError, InputError, RunError, SettingsError, describe
from fedopt.executors.pickling import Parcel, UserModules, pack
from fedopt.executors.ray import Ray
from fedopt.executors.ray.cluster import connected

log = logging.getLogger(__name__)

RAYS_GPUS = ("cuda", "xpu")  # the devices that Ray counts and hands out; workers share any other
ATTEMPTS = 3  # a job that outlives this many workers is probably what kills them


class _Host:
    """A worker process."""

    def load(self, release: str, folder: str, modules: UserModules, threads: int, build: Parcel) -> None:
        if version("fedopt") != release:
            raise InputError(f"a Ray worker has fedopt {version('fedopt')}, and this machine has {release}")
        with suppress(OSError):  # relative paths keep their meaning where the folder is shared
            os.chdir(folder)
        torch.set_num_threads(threads)
        modules.install()
        self._held = build.open(shared=True)()

    def run(self, work: Parcel, job: Parcel, *shared: Parcel) -> Parcel:
        return pack(work.open()(self._held, job.open(), *(parcel.open(shared=True) for parcel in shared)))


class Sharing(NamedTuple):
    """A job whose `work` also gets something from `Pool.share`, as a last argument."""

    job: Any
    shared: Any


class Lost(NamedTuple):
    """In place of the result of a job that killed its workers."""

    reason: str


@dataclass(eq=False)
class _Job:
    number: int
    arguments: tuple[Any, ...]
    attempts: int = 0
    result: Parcel | None = None


class Pool:
    def __init__(self, settings: Ray, device: str, jobs: int) -> None:
        """Connects and sizes the pool for `jobs` at a time, on `device`: auto, or a kind of device."""
        self._settings = settings
        self._idle: list[Any] = []
        self._busy: dict[Any, tuple[Any, _Job | None]] = {}  # by awaited result; no job means starting
        self._failed_starts = 0
        with ExitStack() as stack:
            self.cluster = stack.enter_context(connected(settings.address))
            if device == "auto":
                device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
            self.device = device
            self._needs = {"CPU": settings.cpus, **({"GPU": settings.gpus} if device in RAYS_GPUS else {})}
            # Asking for more than there is makes an autoscaling cluster grow.
            self.size = min(jobs, settings.workers or self._room())
            self._exits = stack.pop_all()

    def _room(self) -> int:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(min(int(has.get(kind, 0) / need) for kind, need in self._needs.items()) for has in nodes)
        if not room:
            raise SettingsError(
                f"executor: no node of {self.cluster} has room for a worker with {self._needed}. "
                "Lower executor.cpus or change device; if the cluster scales on demand, set executor.workers."
            )
        return room

    @property
    def _needed(self) -> str:
        return " and ".join(f"{need:g} {kind}" for kind, need in self._needs.items())

    def share(self, value: Any, on_cpu: bool = True) -> Any:
        """Stores `value`, which travels once to each node that needs it."""
        try:
            parcel = pack(value, on_cpu)
        except Exception as error:
            raise InputError(f"the model, loss or data cannot be sent to Ray: {describe(error)}") from error
        return ray.put(parcel)

    def start(self, build: Callable[[], Any]) -> None:
        """Each worker holds what `build` returns. Waits for the first; the others join when they are up."""
        modules, threads = ray.put(UserModules()), self._settings.cpus
        self._load: tuple[Any, ...] = (
            version("fedopt"),
            str(Path.cwd()),
            modules,
            threads,
            self.share(build, on_cpu=self.device == "cpu"),
        )
        self._host = ray.remote(num_cpus=threads, num_gpus=self._needs.get("GPU", 0))(_Host)
        for _ in range(self.size):
            self._add_worker()
        while not self._idle:
            self._wait(deque())

    def map(self, work: Callable[..., Any], jobs: Iterable[Any]) -> Iterator[Any]:
        """`work(held, job)` in the order of `jobs`."""
        for _, result in self.results(work, jobs, ordered=True):
            if isinstance(result, Lost):
                raise RunError(result.reason)
            yield result

    def results(
        self, work: Callable[..., Any], jobs: Iterable[Any], ordered: bool
    ) -> Iterator[tuple[int, Any]]:
        """Each job's place in `jobs`, with its result or `Lost`. Only a few run ahead of the reader."""
        stored_work, remaining = self.share(work), enumerate(jobs)
        on_cpu = self.device == "cpu"
        unread: list[_Job] = []
        unsent: deque[_Job] = deque()
        while True:
            for number, job in itertools.islice(remaining, 2 * self.size - len(unread)):
                arguments = (pack(job.job, on_cpu), job.shared) if isinstance(job, Sharing) else (pack(job),)
                unread.append(_Job(number, arguments))
                unsent.append(unread[-1])
            while unsent and self._idle:
                worker, sent = self._idle.pop(), unsent.popleft()
                self._busy[worker.run.remote(stored_work, *sent.arguments)] = worker, sent
            if not unread:
                return
            for done in unread[:1] if ordered else unread:
                if done.result is not None:
                    unread.remove(done)
                    yield done.number, done.result.open()
                    break
            else:
                self._wait(unsent)

    def close(self) -> None:
        for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
            ray.kill(worker)
        self._idle, self._busy, self._load = [], {}, ()
        self._exits.close()

    def _add_worker(self) -> None:
        worker = self._host.remote()
        self._busy[worker.load.remote(*self._load)] = worker, None

    def _wait(self, unsent: deque[_Job]) -> None:
        """Until one worker has started, finished its job or died."""
        working = any(job for _, job in self._busy.values())
        ready, _ = ray.wait(list(self._busy), timeout=None if working else self._settings.patience)
        if not ready:
            raise RunError(
                f"no Ray worker came up in {self._settings.patience:g} s (executor.patience). "
                f"Each needs {self._needed}; `ray status` shows what is free"
            )
        worker, job = self._busy.pop(ready[0])
        try:
            result = ray.get(ready[0])
        except RayTaskError as error:
            ray.kill(worker)
            if isinstance(error.cause, FedoptError):
                raise error.cause from None
            doing = "failed" if job else "could not load the model, loss or data"
            raise RunError(f"a Ray worker {doing}: {describe(error.cause)}") from error
        except RayError as error:
            ray.kill(worker)
            self._replace(job, unsent, " ".join(str(error).split()))
        else:
            self._idle.append(worker)
            if job:
                job.result = result
            else:
                self._failed_starts = 0

    def _replace(self, job: _Job | None, unsent: deque[_Job], reason: str) -> None:
        if job is None:
            self._failed_starts += 1
            if self._failed_starts >= ATTEMPTS * self.size:
                raise RunError(
                    f"Ray workers die as they start; each needs fedopt installed. Ray says: {reason}"
                )
        else:
            job.attempts += 1
            if job.attempts < ATTEMPTS:
                log.warning("a Ray worker was lost; its work is done again")
                unsent.appendleft(job)
            else:
                job.result = pack(Lost(f"{ATTEMPTS} Ray workers died on the same job. Ray says: {reason}"))
        # A node's workers die together, and the dead must not use up a job's attempts.
        self._busy.update((worker.__ray_ready__.remote(), (worker, None)) for worker in self._idle)
        self._idle.clear()
        self._add_worker()
