"""One client's share of a task, and where its reply waits."""

from __future__ import annotations

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import numpy as np

from fedopt.core.messages import Tensors
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import Spec, unpack
from fedopt.transport.stream import Parcel, Stream, announced

TRANSFERS = 16  # at a time in each direction, when a cohort is larger than this
TURN_SECONDS = 2
ROOM_SECONDS = 1


@dataclass(frozen=True)
class Missed:
    reason: str
    by_absence: bool = False  # not by its training, so another attempt at the round may go better


@dataclass(frozen=True)
class Upload:
    """In memory, or in a file without a name, which goes when it is closed or the process dies."""

    specs: list[Spec]
    size: int
    content: np.ndarray | IO[bytes]

    def load(self) -> Tensors:
        if isinstance(self.content, np.ndarray):
            return unpack(self.specs, self.content)
        with self.content as file:
            return unpack(self.specs, np.memmap(file, np.uint8, "r+"))


@dataclass
class Job:
    client: int
    order: pb.Task
    parcel: Parcel | None  # None once it is closed, like `reply`
    largest: int  # bytes of its reply
    folder: Path  # where its reply waits if there is no room in memory
    due: float  # by time.monotonic
    reply: Future[Upload | Missed] | None
    room: asyncio.Event = field(default_factory=asyncio.Event)  # set once the sum has come near enough

    def close(self, reply: Upload | Missed) -> None:
        """The first reply stands. Only whoever waits for it holds it from here on."""
        if self.reply is not None:
            self.reply.set_result(reply)
        self.reply = self.parcel = None

    async def wait_for_room(self) -> None:
        """Briefly: on a fast network that beats the disk, and on a slow one uploads must overlap."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(ROOM_SECONDS, (self.due - time.monotonic()) / 4)):
                await self.room.wait()

    async def receive(self, stream: Stream[pb.Up], message: pb.Up) -> Upload:
        specs, size = announced(message, self.largest)
        if self.room.is_set() or not size:
            return Upload(specs, size, await stream.packed(size))
        file = tempfile.TemporaryFile(dir=self.folder)  # noqa: SIM115
        try:
            async for chunk in stream.chunks(size):
                file.write(chunk)
            file.flush()
        except BaseException:
            file.close()
            raise
        return Upload(specs, size, file)


class Turns:
    """Limits how many transfers fill gRPC's buffers at once. One that is slow gives up its place."""

    def __init__(self) -> None:
        self._places = asyncio.Semaphore(TRANSFERS)

    @asynccontextmanager
    async def one(self) -> AsyncIterator[None]:
        await self._places.acquire()
        held = True

        def release() -> None:
            nonlocal held
            if held:
                held = False
                self._places.release()

        timer = asyncio.get_running_loop().call_later(TURN_SECONDS, release)
        try:
            yield
        finally:
            timer.cancel()
            release()
