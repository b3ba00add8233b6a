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
from fedopt.transport.codec import ProtocolError
from fedopt.transport.participant import public_reason
from fedopt.transport.stream import Stream
from fedopt_client.runner import PendingTask, TaskRunner

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
REFUSAL_SECONDS = 5

T = TypeVar("T")


class ServerCall:
    def __init__(self, stream: Stream[pb.Down], runner: TaskRunner, on_welcome: Callable[[], None]) -> None:
        self._stream, self._runner, self._on_welcome = stream, runner, on_welcome
        self._outbox: asyncio.Queue[PendingTask | None] = asyncio.Queue()  # None stands for Idle
        self._turn = asyncio.Event()
        self._logged = -float("inf")

    async def run(self, hello: pb.Hello) -> pb.Finish:
        stream, runner = self._stream, self._runner
        await stream.send(pb.Up(hello=hello))
        if (message := await stream.receive("welcome", "finish")).HasField("finish"):
            return message.finish
        self._on_welcome()
        await stream.send(pb.Up(summary=await self._or_refuse(runner.welcome(message.welcome))))
        if (message := await self._receive("plan", "finish")).HasField("finish"):
            return message.finish
        await stream.send(pb.Up(ready=await self._or_refuse(runner.prepare(message.plan))))
        # A failure to send also ends the reading, which then has the server's reason.
        sending = asyncio.create_task(self._send_all())
        sending.add_done_callback(lambda task: task.cancelled() or task.exception())
        try:
            return await self._receive_all()
        finally:
            sending.cancel()

    async def _or_refuse(self, step: Awaitable[T]) -> T:
        """If the step raises, send the server a Refusal with the reason, and raise again."""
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
        stream, runner = self._stream, self._runner
        problem = runner.participant.problem
        largest = contents.largest_task(problem)
        while True:
            message = await self._receive("task", "turn", "withdraw", "frozen", "finish")
            match message.WhichOneof("kind"):
                case "finish":
                    if message.tensors:
                        tensors = await stream.tensors(message, largest)
                        await runner.save_model(tensors, message.finish.memory)
                    return message.finish
                case "turn":
                    self._turn.set()
                case "withdraw":
                    log.warning("the round's deadline has passed without this client")
                    runner.withdraw()
                    self._outbox.put_nowait(None)
                case "frozen":
                    await runner.adopt_frozen(await stream.tensors(message, contents.frozen_size(problem)))
                case _ if message.task.resumed:
                    if runner.pending is None or runner.pending.header.ticket != message.task.ticket:
                        raise ProtocolError("the server resumes a task that this client does not hold")
                    self._outbox.put_nowait(runner.pending)
                case _:
                    runner.withdraw()  # frees the last response before the next task is received
                    self._log(message.task)
                    self._outbox.put_nowait(
                        runner.start(message.task, await stream.tensors(message, largest))
                    )

    async def _send_all(self) -> None:
        while True:
            await self._send(await self._outbox.get())

    async def _send(self, pending: PendingTask | None) -> None:
        if pending is None:
            await self._stream.send(pb.Up(idle=pb.Idle()))
            return
        response = await asyncio.shield(pending.response)
        if response is not None and not pending.withdrawn and pending.header.wait_for_turn:
            self._turn.clear()
            await self._stream.send(pb.Up(offer=pb.Offer()))
            await self._turn.wait()
        if response is not None and not pending.withdrawn:
            await self._stream.send(*response)

    def _log(self, header: pb.Task) -> None:
        if header.kind == TaskKind.TRAIN and time.monotonic() - self._logged >= SECONDS_BETWEEN_LINES:
            self._logged, participant = time.monotonic(), self._runner.participant
            device = participant.problem.device
            log.info("round %d: training on %d examples (%s)", header.round, participant.examples, device)
