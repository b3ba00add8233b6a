"""Loading, training and testing, on one thread, so that the connection stays alive meanwhile."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from fedopt.core.errors import describe
from fedopt.core.files import write_model
from fedopt.core.messages import Failure, Task, TaskKind, Tensors
from fedopt.core.text import printable
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.transport import contents
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.participant import Holdings, Participant, public_reason
from fedopt.transport.settings import Own, client_config
from fedopt.transport.stream import Parcel, ProtocolError
from fedopt.transport.study import Study, demands
from fedopt_client.state import AcceptedStudy, StoredMemory

log = logging.getLogger(__name__)

T = TypeVar("T")
Answer = tuple[pb.Up, Parcel | None]


@dataclass
class Job:
    order: pb.Task
    withdrawn: bool = False
    answer: asyncio.Future[Answer | None] = field(init=False)  # None if it was withdrawn in time


class Worker:
    """Outlives any one call: what it has loaded or trained is there when the client reconnects."""

    def __init__(self, name: str, own: Own, state: Path, save: Path | None, accepted: AcceptedStudy) -> None:
        self._name, self._own, self._state, self._save = name, own, state, save
        self._accepted = accepted
        self._thread = ThreadPoolExecutor(1, "fedopt-client")
        self._welcome: tuple[str, str] | None = None
        self._plan: pb.Plan | None = None
        self.job: Job | None = None

    async def welcome(self, welcome: pb.Welcome) -> pb.Summary:
        """Accept the study, or raise."""
        if self._welcome != (welcome.run, welcome.settings):
            self.withdraw()
            if (accepted := self._accepted.study) is not None:
                accepted.require_run(welcome.run)
            config = client_config(welcome.settings, self._own)
            self._study = Study.offered(welcome.run, welcome.settings)
            if accepted is not None:
                accepted.require_same(self._study)
            log.info("study %s asks for %s", printable(welcome.run[:8]), demands(config))
            self._memory = StoredMemory(self._state, self._name, welcome.run)
            tested = self._memory.folder / "tested.safetensors"
            self._holdings = await self._run(lambda: Holdings(config, self._own, self._name, tested))
            self._welcome, self._plan = (welcome.run, welcome.settings), None
        summary = await self._run(self._holdings.summary) if welcome.wants_summary else {}
        self._accepted.accept(self._study)
        return pb.Summary(json=json.dumps(summary))

    def finish(self, finish: pb.Finish) -> None:
        """A study that fails after its start may be resumed, so it is still this client's."""
        if (accepted := self._accepted.study) is not None:
            accepted.require_run(finish.run)
        if not finish.failure or self._plan is None:
            self._accepted.end()

    async def prepare(self, plan: pb.Plan) -> pb.Ready:
        if self._plan != plan:
            self.withdraw()
            await self._run(lambda: self._prepare(plan))
            self._plan = plan
        return pb.Ready(
            signature=contents.signature(self.participant.problem),
            frozen_digest=self._frozen_digest,
            has_test=self.participant.has_test,
            holding=self.job.order.ticket if self.job else 0,
        )

    async def adopt_frozen(self, tensors: Tensors) -> None:
        try:
            await self._run(lambda: self.participant.adopt_frozen(tensors))
        except ValueError as error:
            raise ProtocolError(str(error)) from None
        self._frozen_digest = await self._run(lambda: contents.frozen_digest(self.participant.problem))

    def start(self, order: pb.Task, tensors: Tensors) -> Job:
        self.withdraw()
        task = self._read_task(order.kind, order.round, tensors)
        job = self.job = Job(order)
        job.answer = self._run(lambda: self._answer(job, task))
        return job

    async def save_model(self, tensors: Tensors, memory: int) -> None:
        """The final model, with whatever this client keeps to itself."""
        self.withdraw()
        if (path := self._save) is not None:
            weights = self._read_task(TaskKind.EVALUATE, 0, tensors).weights
            await self._run(
                lambda: write_model(path, self.participant.model(weights, self._memory.read(memory)))
            )
            log.info("the model is in %s", path)

    def withdraw(self) -> None:
        if self.job is not None:
            self.job.withdrawn = True
            self.participant.cancelled.set()
            self.job = None

    def close(self) -> None:
        self.withdraw()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _read_task(self, kind: str, round: int, tensors: Tensors) -> Task:
        try:
            return contents.read_task(kind, round, tensors, self.participant.problem)
        except ValueError as error:
            raise ProtocolError(str(error)) from None

    def _prepare(self, plan: pb.Plan) -> None:
        try:
            description = validate(Description, contents.read_object(plan.description))
        except ValueError as error:
            raise ProtocolError(f"the description of the data is malformed: {error}") from None
        self.participant = Participant(self._holdings, description, plan.number, alone=True)
        self._frozen_digest = contents.frozen_digest(self.participant.problem)

    def _answer(self, job: Job, task: Task) -> Answer | None:
        self.participant.cancelled.clear()
        if job.withdrawn:
            return None
        try:
            reply = self._work(job.order, task)
        except CancelledError:
            return None
        except Exception as error:
            log.warning("round %d failed: %s", task.round, describe(error))
            reply = Failure(self.participant.number, public_reason(error))
        if isinstance(reply, Failure):
            return pb.Up(result=pb.Result(ticket=job.order.ticket, failure=reply.reason)), None
        return pb.Up(result=pb.Result(ticket=job.order.ticket)), Parcel(reply)

    def _work(self, order: pb.Task, task: Task) -> Tensors | Failure:
        memory = self._memory.read(order.memory) if order.memory else {}
        outcome = self.participant.handle(task, memory)
        if isinstance(outcome.reply, Failure):
            return outcome.reply
        if outcome.memory:
            if order.memory and not memory:
                log.warning(
                    "the memory of round %d is not in %s, so it starts afresh",
                    order.memory,
                    self._memory.folder,
                )
            self._memory.write(task.round, outcome.memory, [order.memory, *order.keep])
        return contents.reply_tensors(outcome.reply)
