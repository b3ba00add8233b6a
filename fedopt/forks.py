"""Worker processes forked from this one, so that Python's global lock does not hold the cores back."""

from __future__ import annotations

import gc
import io
import mmap
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch import Tensor

from fedopt.errors import RunError

ALIGNMENT = 64


def can_fork() -> bool:
    """A forked child can use neither OpenMP's pool nor the threads that autograd starts for a GPU."""
    alone = torch.get_num_threads() == 1 and not torch.cuda.is_available()
    return sys.platform == "linux" and alone and not multiprocessing.current_process().daemon


class _Tray:
    """Shared memory that carries the tensors of one message at a time. The rest goes through a pipe."""

    def __init__(self) -> None:
        self._file = os.memfd_create("fedopt")
        self._bytes = torch.empty(0, dtype=torch.uint8)

    def tensor(self, offset: int, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        if not shape.numel():
            return torch.empty(shape, dtype=dtype)
        end = offset + shape.numel() * dtype.itemsize
        if end > self._bytes.numel():
            if end > os.fstat(self._file).st_size:
                os.ftruncate(self._file, 2 * end)
            self._bytes = torch.frombuffer(mmap.mmap(self._file, 0), dtype=torch.uint8)
        return self._bytes[offset:end].view(dtype).view(shape)

    def put(self, message: object) -> bytes:
        stream = io.BytesIO()
        _Packer(stream, self).dump(message)
        return stream.getvalue()

    def get(self, packed: bytes, copy: bool) -> Any:
        """Without `copy`, the tensors last until the next `put`."""
        return _Unpacker(io.BytesIO(packed), self, copy).load()

    def close(self) -> None:
        os.close(self._file)


class _Packer(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, tray: _Tray) -> None:
        super().__init__(stream)
        self._tray, self._used = tray, 0

    def persistent_id(self, item: object) -> object:
        if not isinstance(item, Tensor):
            return None
        place = (self._used, item.shape, item.dtype)
        self._tray.tensor(*place).copy_(item)
        self._used += -(-item.nbytes // ALIGNMENT) * ALIGNMENT
        return place


class _Unpacker(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tray: _Tray, copy: bool) -> None:
        super().__init__(stream)
        self._tray, self._copy = tray, copy

    def persistent_load(self, place: Any) -> Tensor:
        tensor = self._tray.tensor(*place)
        return tensor.clone() if self._copy else tensor


class Forks:
    """Runs `work(common, job)`. The children inherit `work` and all that it refers to, data included."""

    def __init__(self, count: int, work: Callable[[Any, Any], Any]) -> None:
        context = multiprocessing.get_context("fork")
        self._work, self._common = work, _Tray()
        self._trays: dict[Any, tuple[_Tray, _Tray]] = {}  # each child's jobs and results, by its pipe
        self._children = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            self._trays[ours] = (_Tray(), _Tray())
            child = context.Process(target=self._serve, args=(theirs, *self._trays[ours]), daemon=True)
            child.start()
            theirs.close()
            self._children.append(child)

    def map(self, common: object, jobs: Iterable[object], keep: bool = True) -> Iterator[Any]:
        """Results in the order of `jobs`. Only a few run ahead of the reader, which bounds memory.

        Without `keep`, their tensors may last only until the next call.
        """
        shared, waiting = self._common.put(common), iter(jobs)
        first = list(islice(waiting, len(self._trays) + 1))
        # If no job has to wait, the first stays here, where it needs no copying and no waking.
        own = [first.pop(0)] if 0 < len(first) <= len(self._trays) else []
        waiting = chain(first, waiting)
        job = next(waiting, None)
        idle = list(self._trays)
        running: dict[Any, int] = {}
        finished: dict[int, Any] = {}
        started = delivered = 0
        try:
            while True:
                while job and idle and started - delivered < 3 * len(self._trays):
                    pipe = idle.pop()
                    pipe.send((shared, self._trays[pipe][0].put(job)))
                    running[pipe], started, job = started, started + 1, next(waiting, None)
                if own:
                    yield self._work(common, own.pop())
                if delivered == started:
                    return
                ready: list[Any] = wait(list(running), 0 if delivered in finished else None)
                for pipe in ready:
                    finished[running.pop(pipe)] = self._trays[pipe][1].get(
                        pipe.recv_bytes(), keep or bool(job)
                    )
                    idle.append(pipe)
                if not ready:  # idle children get their next job first
                    yield finished.pop(delivered)
                    delivered += 1
        except (EOFError, ConnectionError):
            raise RunError("a worker process died, perhaps for lack of memory") from None

    def close(self) -> None:
        for child in self._children:
            child.kill()
        for child in self._children:
            child.join()
            child.close()
        for pipe, trays in self._trays.items():
            for resource in (pipe, *trays):
                resource.close()
        self._common.close()

    def _serve(self, pipe: Connection, jobs: _Tray, results: _Tray) -> None:
        # Waking for a job must not take the core from the parent, which has other children to wake.
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        gc.freeze()  # a collection would copy every page of the parent's objects
        sys.stderr = sys.__stderr__
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        threading.Thread(target=_follow_parent, daemon=True).start()
        while True:
            common, job = pipe.recv()
            pipe.send_bytes(results.put(self._work(self._common.get(common, False), jobs.get(job, False))))


def _follow_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
