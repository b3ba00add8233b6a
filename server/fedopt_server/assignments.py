"""A task as assigned to one client, and where its reply waits."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedopt.core.messages import Tensors
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.stream import Payload, Stream

TRANSFERS = 16  # at a time in each direction, when a cohort is larger than this
SLOT_SECONDS = 2
BUFFER_WAIT_SECONDS = 1


@dataclass(frozen=True)
class NoReply:
    reason: str
    by_absence: bool = False  # it was away or late, so repeating the round may help


@dataclass
class Assignment:
    client: int
    header: pb.Task
    payload: Payload | None  # None once it is closed, like `reply`
    largest_reply: int  # bytes
    folder: Path  # where its reply waits if it cannot wait in memory
    due: float  # by time.monotonic
    reply: Future[Tensors | NoReply] | None
    buffered: asyncio.Event = field(default_factory=asyncio.Event)  # set once its reply may wait in memory

    def close(self, reply: Tensors | NoReply) -> None:
        """Only the first reply counts. References are dropped, so that the tensors can be freed."""
        if self.reply is not None:
            self.reply.set_result(reply)
        self.reply = self.payload = None

    async def wait_for_buffer(self) -> None:
        """Only briefly: on a fast network waiting beats the disk, but on a slow one uploads must overlap."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(BUFFER_WAIT_SECONDS, (self.due - time.monotonic()) / 4)):
                await self.buffered.wait()

    async def receive(self, stream: Stream[pb.Up], size: int) -> np.ndarray:
        """The reply's bytes, in memory or mapped from a nameless file, which cannot outlive the process."""
        if self.buffered.is_set() or not size:
            return await stream.packed(size)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            async for chunk in stream.chunks(size):
                file.write(chunk)
            file.flush()
            return np.memmap(file, np.uint8, "r+")


@asynccontextmanager
async def transfer_slot(slots: asyncio.Semaphore) -> AsyncIterator[None]:
    """Limits how many transfers fill gRPC's buffers at once. A slow one goes on, but frees its slot."""
    await slots.acquire()
    with ExitStack() as held:
        held.callback(slots.release)
        held.callback(asyncio.get_running_loop().call_later(SLOT_SECONDS, held.close).cancel)
        yield
