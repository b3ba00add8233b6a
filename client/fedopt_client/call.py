"""One call to the server, from Hello until the study ends or the connection breaks."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from fedopt.core.errors import InputError, WriteError, describe
from fedopt.core.messages import TaskKind, Tensors
from fedopt.core.text import printable
from fedopt.data.rules import PolicyRefusal
from fedopt.transport import contents, logs
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.audit import ANSWERS, REPLIES, AuditLog
from fedopt.transport.codec import ProtocolError
from fedopt.transport.participant import public_reason
from fedopt.transport.stream import LARGEST_REQUEST, Payload, Stream
from fedopt_client.audit import disclosure, readable
from fedopt_client.runner import PendingTask, Response, TaskRunner
from fedopt_client.welcome import study_kind

log = logging.getLogger(__name__)

SECONDS_BETWEEN_LINES = 10
REFUSAL_SECONDS = 5


class _OutOfStudy(Exception):
    """A client that stays takes no part in this study, and has only its end to wait for."""


class ServerCall:
    def __init__(
        self,
        stream: Stream[pb.Down],
        hello: pb.Hello,
        runner: TaskRunner,
        audit: AuditLog,
        on_answer: Callable[[], None],
    ) -> None:
        """`on_answer` is called when the server first answers."""
        self._stream, self._hello, self._runner = stream, hello, runner
        self._audit, self._on_answer = audit, on_answer
        self._outbox: asyncio.Queue[PendingTask | None] = asyncio.Queue()  # None stands for Idle
        self._turn = asyncio.Event()
        self._logged = -float("inf")

    async def run(self) -> pb.Finish:
        try:
            return await self._take_part()
        except _OutOfStudy:
            self._runner.release()
            return (await self._receive("finish")).finish

    async def dry_run(self) -> str:
        """The report. Nothing is sent after the Hello."""
        if (message := await self._greet()).HasField("finish"):
            raise InputError("the server's study is over")
        tensors = await self._read_welcome(message)
        last = await self._receive("plan", "finish")
        self._audit.record("dry run")
        return await self._runner.dry_run(
            message.welcome, tensors, last.plan if last.HasField("plan") else None
        )

    async def _take_part(self) -> pb.Finish:
        if (message := await self._greet()).HasField("finish"):
            return message.finish
        runner, welcome, tensors = self._runner, message.welcome, await self._read_welcome(message)
        if welcome.kind != "train":
            await self._reply(runner.answer(welcome, tensors), ANSWERS[welcome.kind])
            return (await self._receive("finish")).finish
        await self._reply(runner.welcome(welcome))
        if (message := await self._receive("plan", "finish")).HasField("finish"):
            return message.finish
        self._audit.record("asked", encoding=readable(message.plan.description))
        await self._reply(runner.prepare(message.plan))
        return await self._exchange()

    async def _greet(self) -> pb.Down:
        """The Hello is recorded only with a study, since most find no server."""
        await self._stream.send(pb.Up(hello=self._hello))
        message = await self._stream.receive("welcome", "finish", "exclusion")
        self._on_answer()
        if message.HasField("exclusion"):
            self._audit.end()
        return self._unless_excluded(message)

    async def _read_welcome(self, message: pb.Down) -> Tensors:
        welcome, audit = message.welcome, self._audit
        kind, logs.context.study = study_kind(welcome), welcome.run
        audit.begin(welcome.run, kind, welcome.settings)
        self._record(pb.Up(hello=self._hello), None)
        request = {"request": readable(welcome.request)} if welcome.request else {}
        audit.record("asked", settings=readable(welcome.settings), **request)
        return await self._stream.tensors(message, 0 if kind == "train" else LARGEST_REQUEST)

    async def _reply(self, step: Awaitable[Response], name: str = "") -> None:
        """Send what the step gives. If it raises, send a Refusal with the reason instead, and raise."""
        try:
            response = await step
        except Exception as error:
            stays = self._hello.stays
            refusal = pb.Refusal(reason=public_reason(error), final=stays or isinstance(error, PolicyRefusal))
            await self._send(pb.Up(refusal=refusal))
            if stays:
                log.warning("%s", describe(error))
                raise _OutOfStudy from None
            with suppress(Exception):  # the server ends the call once it has read that
                await asyncio.wait_for(self._stream.receive(), REFUSAL_SECONDS)
            raise
        await self._send(*response, name)

    async def _send(
        self, message: pb.Up, payload: Payload | None = None, name: str = "", **more: Any
    ) -> None:
        """All that leaves after the Hello passes here, and is in the audit log before it does."""
        self._record(message, payload, name, **more)
        await self._stream.send(message, payload)

    def _record(self, message: pb.Up, payload: Payload | None, name: str = "", **more: Any) -> None:
        if (sent := disclosure(message, payload, name)) is not None:
            self._audit.record("refused" if message.HasField("refusal") else "sent", **more, **sent)

    async def _receive(self, *kinds: str) -> pb.Down:
        while (message := await self._stream.receive(*kinds, "notice", "exclusion")).HasField("notice"):
            log.warning("the server says: %s", printable(message.notice.text))
        return self._unless_excluded(message)

    def _unless_excluded(self, message: pb.Down) -> pb.Down:
        if not message.HasField("exclusion"):
            return message
        reason = printable(message.exclusion.reason)
        self._audit.record("excluded", reason=reason)
        if not self._hello.stays:
            raise InputError(f"the server refused this client: {reason}")
        log.warning("the server leaves this client out: %s", reason)
        raise _OutOfStudy

    async def _exchange(self) -> pb.Finish:
        receiving, sending = asyncio.create_task(self._receive_all()), asyncio.create_task(self._send_all())
        try:
            await asyncio.wait([receiving, sending], return_when=asyncio.FIRST_COMPLETED)
            # Any other failure to send also ends the reading, which then has the server's reason.
            if sending.done() and isinstance(error := sending.exception(), WriteError):
                raise error
            return await receiving
        finally:
            for direction in (receiving, sending):
                direction.cancel()
                direction.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _receive_all(self) -> pb.Finish:
        stream, runner = self._stream, self._runner
        problem = runner.participant.problem
        largest = contents.largest_task(problem)
        while True:
            message = await self._receive("task", "turn", "withdraw", "frozen", "finish")
            match message.WhichOneof("kind"):
                case "finish":
                    if message.tensors:
                        await self._save_model(await stream.tensors(message, largest), message.finish)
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

    async def _save_model(self, tensors: Tensors, finish: pb.Finish) -> None:
        try:
            if path := await self._runner.save_model(tensors, finish):
                log.info("the model is in %s", path)
        except Exception as error:
            if not self._hello.stays:
                raise
            log.error("the model is not saved: %s", describe(error))
        self._hello.saved = finish.run

    async def _send_all(self) -> None:
        while True:
            await self._send_response(await self._outbox.get())

    async def _send_response(self, pending: PendingTask | None) -> None:
        if pending is None:
            await self._send(pb.Up(idle=pb.Idle()))
            return
        header, response = pending.header, await asyncio.shield(pending.response)
        if response is not None and not pending.withdrawn and header.wait_for_turn:
            self._turn.clear()
            await self._send(pb.Up(offer=pb.Offer()))
            await self._turn.wait()
        if response is not None and not pending.withdrawn:
            await self._send(*response, REPLIES[header.kind], round=header.round)

    def _log(self, header: pb.Task) -> None:
        if header.kind == TaskKind.TRAIN and time.monotonic() - self._logged >= SECONDS_BETWEEN_LINES:
            self._logged, participant = time.monotonic(), self._runner.participant
            device = participant.problem.device
            log.info("round %d: training on %d examples (%s)", header.round, participant.examples, device)
