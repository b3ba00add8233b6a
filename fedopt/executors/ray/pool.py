"""A pool of Ray actors that each hold one object, such as a model with the clients' data."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import ray
import torch
from ray.exceptions import RayError, RayTaskError

from fedopt.core.errors import FedoptError, InputError, RunError, SettingsError, describe
from fedopt.executors.job_queue import JobQueue, Lost, WorkerDiedError
from fedopt.executors.pickling import Packed, UserModules, pack, pack_input
from fedopt.executors.ray.cluster import connected
from fedopt.executors.ray.settings import RaySettings

RAYS_GPUS = ("cuda", "xpu")  # the devices that Ray counts and hands out; workers share any other


class _Actor:
    def load(self, release: str, folder: str, modules: UserModules, threads: int, build: Packed) -> None:
        if version("fedopt") != release:
            raise InputError(f"a Ray worker has fedopt {version('fedopt')}, and this machine has {release}")
        with suppress(OSError):  # relative paths keep their meaning where the folder is shared
            os.chdir(folder)
        torch.set_num_threads(threads)
        modules.install()
        self._held = build.open(shared=True)()

    def run(self, work: Packed, job: Packed, *shared: Packed) -> Packed:
        return pack(work.open()(self._held, job.open(), *(value.open(shared=True) for value in shared)))


class Pool(JobQueue):
    """Connects to a cluster, and sizes the pool for it.

    Args:
        settings: the cluster, and what each worker needs.
        device: `auto`, or a kind of device.
        jobs: the most that will run at a time.
    """

    attempts = 3  # a job that outlives this many workers is probably what kills them

    def __init__(self, settings: RaySettings, device: str, jobs: int) -> None:
        super().__init__()
        self._settings = settings
        with ExitStack() as stack:
            self.cluster = stack.enter_context(connected(settings.address))
            if device == "auto":
                device = "cuda" if ray.cluster_resources().get("GPU") else "cpu"
            self.device = device
            self._needs = {"CPU": settings.cpus, **({"GPU": settings.gpus} if device in RAYS_GPUS else {})}
            self._needs_text = " and ".join(f"{need:g} {kind}" for kind, need in self._needs.items())
            # Asking for more than there is makes an autoscaling cluster grow.
            self.size = min(jobs, settings.workers or self._capacity())
            self._exits = stack.pop_all()

    def share(self, value: Any, on_cpu: bool = True) -> Any:
        """Stores `value`, which travels once to each node that needs it, and returns a reference."""
        return ray.put(pack_input(value, on_cpu))

    def start(self, build: Callable[[], Any]) -> None:
        """Each worker holds what `build` returns. Waits for the first; the others join when they are up."""
        modules, threads = ray.put(UserModules()), self._settings.cpus
        stored = self.share(build, on_cpu=self.device == "cpu")
        self._load: tuple[Any, ...] = (version("fedopt"), str(Path.cwd()), modules, threads, stored)
        self._actor = ray.remote(num_cpus=threads, num_gpus=self._needs.get("GPU", 0))(_Actor)
        self._add_workers(self.size)
        while not self._idle:
            self._collect()

    def map(self, work: Callable[..., Any], jobs: Iterable[Any]) -> Iterator[Any]:
        """`work(held, job)` for each job, in order."""
        stored = self.share(work)
        for _, result in self._dispatch(((stored, pack(job)) for job in jobs), ordered=True):
            if isinstance(result, Lost):
                raise RunError(result.reason)
            yield result.open()

    def as_completed(
        self, work: Callable[..., Any], jobs: Iterable[tuple[Any, Any]]
    ) -> Iterator[tuple[int, Any]]:
        """Each job's index, with `work(held, job, shared)` or `Lost`. `shared` comes from `share`."""
        stored = self.share(work)
        payloads = ((stored, pack(job, self.device == "cpu"), shared) for job, shared in jobs)
        for number, result in self._dispatch(payloads, ordered=False):
            yield number, result if isinstance(result, Lost) else result.open()

    def close(self) -> None:
        for worker in [*self._idle, *(worker for worker, _ in self._busy.values())]:
            ray.kill(worker)
        self._idle, self._busy, self._load = [], {}, ()
        self._unsent.clear()
        self._exits.close()

    def _capacity(self) -> int:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room = sum(min(int(has.get(kind, 0) / need) for kind, need in self._needs.items()) for has in nodes)
        if not room:
            raise SettingsError(
                f"executor: no node of {self.cluster} has room for a worker with {self._needs_text}. "
                "Lower executor.cpus or change device; if the cluster scales on demand, set executor.workers."
            )
        return room

    def _start_worker(self) -> tuple[Any, Any]:
        worker = self._actor.remote()
        return worker, worker.load.remote(*self._load)

    def _submit(self, worker: Any, payload: tuple[Any, ...]) -> Any:
        return worker.run.remote(*payload)

    def _wait(self, futures: list[Any]) -> Any:
        working = any(job for _, job in self._busy.values())
        ready, _ = ray.wait(futures, timeout=None if working else self._settings.patience)
        if not ready:
            raise RunError(
                f"no Ray worker came up in {self._settings.patience:g} s (executor.patience). "
                f"Each needs {self._needs_text}; `ray status` shows what is free"
            )
        return ready[0]

    def _receive(self, worker: Any, future: Any, starting: bool) -> Any:
        try:
            return ray.get(future)
        except RayTaskError as error:
            ray.kill(worker)
            if isinstance(error.cause, FedoptError):
                raise error.cause from None
            doing = "could not load the model, loss or data" if starting else "failed"
            raise RunError(f"a Ray worker {doing}: {describe(error.cause)}") from error
        except RayError as error:
            ray.kill(worker)
            # A node's workers die together. Idle ones are pinged, so that the dead use up no attempts.
            self._busy.update((idle.__ray_ready__.remote(), (idle, None)) for idle in self._idle)
            self._idle.clear()
            raise WorkerDiedError(" ".join(str(error).split())) from None
