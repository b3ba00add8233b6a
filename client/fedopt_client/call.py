"""One call to the server, from Hello until the run ends or the connection breaks."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from fedopt.core.messages import TaskKind
from fedopt.core.text import printable
from fedopt.transport import contents
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.participant import public_reason
from fedopt.transport.stream import ProtocolError, Stream
from fedopt_client.worker import Job, Worker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
REFUSAL_SECONDS = 5

T = TypeVar("T")


class Call:
    def __init__(self, stream: Stream[pb.Down], worker: Worker, on_welcome: Callable[[], None]) -> None:
        self._stream, self._worker, self._on_welcome = stream, worker, on_welcome
        self._outbox: asyncio.Queue[Job | None] = asyncio.Queue()  # None stands for Idle
        self._turn = asyncio.Event()
        self._logged = -float("inf")

    async def run(self, hello: pb.Hello) -> pb.Finish:
        stream, worker = self._stream, self._worker
        await stream.send(pb.Up(hello=hello))
        if (message := await stream.receive("welcome", "finish")).HasField("finish"):
            return message.finish
        self._on_welcome()
        await stream.send(pb.Up(summary=await self._or_refuse(worker.welcome(message.welcome))))
        if (message := await self._receive("plan", "finish")).HasField("finish"):
            return message.finish
        await stream.send(pb.Up(ready=await self._or_refuse(worker.prepare(message.plan))))
        # A failure to send also ends the reading, which then has the server's reason.
        sending = asyncio.create_task(self._send_all())
        sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            return await self._receive_all()
        finally:
            sending.cancel()

    async def _or_refuse(self, step: Awaitable[T]) -> T:
        """If the step raises, the server hears why first."""
        try:
            return await step
        except Exception as error:
            await self._stream.send(pb.Up(refusal=pb.Refusal(reason=public_reason(error))))
            with suppress(Exception):  # the server ends the call once it has read that
                await asyncio.wait_for(self._stream.receive(), REFUSAL_SECONDS)
            raise

    async def _receive(self, *kinds: str) -> pb.Down:
        while (message := await self._stream.receive(*kinds, "notice")).HasField("notice"):
            log.warning("the server says: %s", printable(message.notice.text))
        return message

    async def _receive_all(self) -> pb.Finish:
        stream, worker = self._stream, self._worker
        problem = worker.participant.problem
        largest = contents.largest_task(problem)
        while True:
            message = await self._receive("task", "turn", "withdraw", "frozen", "finish")
            match message.WhichOneof("kind"):
                case "finish":
                    if message.tensors:
                        tensors = await stream.tensors(message, largest)
                        await worker.save_model(tensors, message.finish.memory)
                    return message.finish
                case "turn":
                    self._turn.set()
                case "withdraw":
                    log.warning("the round's deadline has passed without this client")
                    worker.withdraw()
                    self._outbox.put_nowait(None)
                case "frozen":
                    await worker.adopt_frozen(await stream.tensors(message, contents.frozen_size(problem)))
                case _ if message.task.resumed:
                    if worker.job is None or worker.job.order.ticket != message.task.ticket:
                        raise ProtocolError("the server resumes a task that this client does not hold")
                    self._outbox.put_nowait(worker.job)
                case _:
                    worker.withdraw()  # frees the last answer before room is made for the next task
                    self._log(message.task)
                    self._outbox.put_nowait(
                        worker.start(message.task, await stream.tensors(message, largest))
                    )

    async def _send_all(self) -> None:
        while True:
            await self._send(await self._outbox.get())

    async def _send(self, job: Job | None) -> None:
        if job is None:
            await self._stream.send(pb.Up(idle=pb.Idle()))
            return
        answer = await asyncio.shield(job.answer)
        if answer is not None and not job.withdrawn and job.order.wait_for_turn:
            self._turn.clear()
            await self._stream.send(pb.Up(offer=pb.Offer()))
            await self._turn.wait()
        if answer is not None and not job.withdrawn:
            await self._stream.send(*answer)

    def _log(self, order: pb.Task) -> None:
        if order.kind == TaskKind.TRAIN and time.monotonic() - self._logged >= SECONDS_BETWEEN_LINES:
            self._logged, participant = time.monotonic(), self._worker.participant
            device = participant.problem.device
            log.info("round %d: training on %d examples (%s)", order.round, participant.examples, device)
