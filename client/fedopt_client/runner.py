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
from fedopt.transport.codec import ProtocolError
from fedopt.transport.participant import ClientData, Participant, public_reason
from fedopt.transport.settings import ClientOptions
from fedopt.transport.stream import Payload
from fedopt.transport.study import describe_study, read_study
from fedopt_client.state import AcceptedStudy, StateFiles

log = logging.getLogger(__name__)

T = TypeVar("T")
Response = tuple[pb.Up, Payload | None]


@dataclass
class PendingTask:
    header: pb.Task
    withdrawn: bool = False
    response: asyncio.Future[Response | None] = field(init=False)  # None if it was withdrawn in time


class TaskRunner:
    """It outlives a call, so a client that reconnects still has its data, its model and its last update."""

    def __init__(
        self, name: str, options: ClientOptions, state: Path, save: Path | None, accepted: AcceptedStudy
    ) -> None:
        self._name, self._options, self._state, self._save = name, options, state, save
        self._accepted = accepted
        self._thread = ThreadPoolExecutor(1, "fedopt-client")
        self._welcome: tuple[str, str] | None = None
        self._plan: pb.Plan | None = None
        self.pending: PendingTask | None = None

    async def welcome(self, welcome: pb.Welcome) -> pb.Summary:
        """Accept the study, or raise."""
        if self._welcome != (welcome.run, welcome.settings):
            self.withdraw()
            config, self._study = read_study(
                welcome.run, welcome.settings, self._options, self._accepted.study
            )
            log.info("study %s asks for %s", printable(welcome.run[:8]), describe_study(config))
            self._versions = StateFiles(self._state, self._name, welcome.run)
            tested = self._versions.folder / "tested.safetensors"
            self._data = await self._run(lambda: ClientData(config, self._options, self._name, tested))
            self._welcome, self._plan = (welcome.run, welcome.settings), None
        summary = await self._run(self._data.summary) if welcome.wants_summary else {}
        self._accepted.accept(self._study)
        return pb.Summary(json=json.dumps(summary))

    def finish(self, finish: pb.Finish) -> None:
        """Forget the study, unless it failed after its start: then it may be resumed."""
        if (accepted := self._accepted.study) is not None:
            accepted.require_run(finish.run)
        if not finish.failure or self._plan is None:
            self._accepted.end()

    async def prepare(self, plan: pb.Plan) -> pb.Ready:
        """Build the model, unless it was built for this plan already."""
        if self._plan != plan:
            self.withdraw()
            await self._run(lambda: self._prepare(plan))
            self._plan = plan
        return pb.Ready(
            signature=contents.signature(self.participant.problem),
            frozen_digest=self.participant.frozen_digest,
            has_test=self.participant.has_test,
            holding=self.pending.header.ticket if self.pending else 0,
        )

    async def adopt_frozen(self, tensors: Tensors) -> None:
        await self._run(lambda: self.participant.adopt_frozen(tensors))

    def start(self, header: pb.Task, tensors: Tensors) -> PendingTask:
        self.withdraw()
        task = contents.read_task(header.kind, header.round, tensors, self.participant.problem)
        pending = self.pending = PendingTask(header)
        pending.response = self._run(lambda: self._respond(pending, task))
        return pending

    async def save_model(self, tensors: Tensors, accepted: int) -> None:
        """Write the final model, with this client's state of round `accepted`."""
        self.withdraw()
        if (path := self._save) is not None:
            weights = contents.read_task(TaskKind.EVALUATE, 0, tensors, self.participant.problem).weights
            await self._run(
                lambda: write_model(path, self.participant.model(weights, self._versions.read(accepted)))
            )
            log.info("the model is in %s", path)

    def withdraw(self) -> None:
        if self.pending is not None:
            self.pending.withdrawn = True
            self.participant.cancelled.set()
            self.pending = None

    def close(self) -> None:
        self.withdraw()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    def _prepare(self, plan: pb.Plan) -> None:
        try:
            description = validate(Description, contents.read_object(plan.description))
        except ValueError as error:
            raise ProtocolError(f"the description of the data is malformed: {error}") from None
        self.participant = Participant(self._data, description, plan.number, alone=True)

    def _respond(self, pending: PendingTask, task: Task) -> Response | None:
        self.participant.cancelled.clear()
        if pending.withdrawn:
            return None
        header = pending.header
        try:
            reply = self.participant.handle(task, self._versions, header.memory, header.keep)
        except CancelledError:
            return None
        except Exception as error:
            log.warning("round %d failed: %s", task.round, describe(error))
            reply = Failure(self.participant.number, public_reason(error))
        if isinstance(reply, Failure):
            return pb.Up(result=pb.Result(ticket=header.ticket, failure=reply.reason)), None
        return pb.Up(result=pb.Result(ticket=header.ticket)), Payload(reply)
