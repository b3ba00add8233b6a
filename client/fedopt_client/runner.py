"""Loading, training and testing, on one thread, so that the connection stays alive meanwhile."""

from __future__ import annotations

import asyncio
import json
import logging
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

from fedopt.config.schema import Config
from fedopt.core.errors import describe
from fedopt.core.messages import Failure, Task, TaskKind, Tensors
from fedopt.data.sites import Tested
from fedopt.runs.saved import write_saved_model
from fedopt.transport import contents
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.answers import answer_query
from fedopt.transport.audit import digest
from fedopt.transport.participant import ClientData, Participant, public_reason
from fedopt.transport.settings import ClientOptions
from fedopt.transport.stream import Payload
from fedopt.transport.study import Study, describe_study, read_study
from fedopt_client.dry_run import dry_run
from fedopt_client.saved_models import SavedModels
from fedopt_client.state import AcceptedStudy, StateFiles, path_for
from fedopt_client.welcome import read_plan, read_query, study_kind, summary_message

log = logging.getLogger(__name__)

T = TypeVar("T")
Response = tuple[pb.Up, Payload | None]


@dataclass
class PendingTask:
    header: pb.Task
    withdrawn: bool = False
    response: asyncio.Future[Response | None] = field(init=False)  # None if it was withdrawn in time


@dataclass
class _Training:
    """What a client holds of the study that it trains for."""

    offer: tuple[str, str, ClientOptions]  # the study's id and settings, and the options that admitted them
    study: Study
    data: ClientData
    state: StateFiles
    plan: pb.Plan | None = None
    participant: Participant = field(init=False)  # once there is a plan


class TaskRunner:
    """It outlives a call, so a client that reconnects still has its data, its model and its last update."""

    def __init__(
        self,
        name: str,
        options: Callable[[], ClientOptions],
        state: Path,
        saved: SavedModels | None,
        accepted: AcceptedStudy | None,
        alone: bool,
    ) -> None:
        """`options` gives those in force. `accepted` is None for a client that serves study after study."""
        self._name, self._options, self._state, self._saved = name, options, state, saved
        self._accepted, self._alone = accepted, alone
        self._thread = ThreadPoolExecutor(1, "fedopt-client")
        self._training: _Training | None = None
        self.pending: PendingTask | None = None

    @property
    def participant(self) -> Participant:
        assert self._training is not None
        return self._training.participant

    async def welcome(self, welcome: pb.Welcome) -> Response:
        """Accept a study that trains, or raise."""
        offer = (welcome.run, welcome.settings, self._options())
        if self._training is None or not _same(self._training.offer, offer):
            self.release()
            state = StateFiles(self._state, self._name, welcome.run)
            config, study = self._read(welcome, offer[2], self._accepted or state.record)
            data = await self._run(lambda: ClientData(config, offer[2], self._name, Tested(state.tested)))
            self._training = _Training(offer, study, data, state)
        training = self._training
        summarize = partial(summary_message, training.data, welcome)
        # Otherwise the thread may be training still, and the call must not wait for that.
        summary = await self._run(summarize) if welcome.wants_summary else summarize()
        if self._accepted is not None:
            self._accepted.accept(training.study)
        return pb.Up(summary=summary), None

    async def answer(self, welcome: pb.Welcome, tensors: Tensors) -> Response:
        """Accept and answer a study that does not train, or raise."""
        self.release()
        options, query = self._options(), read_query(welcome, tensors)
        config, study = self._read(welcome, options, self._accepted)
        trained = query.request.get("study") if query.kind == "evaluate" else None
        state = StateFiles(self._state, self._name, trained) if isinstance(trained, str) else None

        def work() -> Response:
            tested = Tested(state.tested, trains=False) if state else None
            data, lasting = (
                ClientData(config, options, self._name, tested),
                path_for(self._state, self._name, ""),
            )
            answer = answer_query(query, data, lasting, state.final() if state else {})
            return pb.Up(answer=pb.Answer(json=json.dumps(answer.content))), Payload(answer.tensors)

        response = await self._run(work)
        if self._accepted is not None:
            self._accepted.accept(study)
        return response

    async def dry_run(self, welcome: pb.Welcome, tensors: Tensors, plan: pb.Plan | None) -> str:
        return await self._run(lambda: dry_run(self._name, self._options(), welcome, tensors, plan))

    async def prepare(self, plan: pb.Plan) -> Response:
        """Build the model, unless it was built for this plan already."""
        training = self._training
        assert training is not None
        if training.plan != plan:
            self.withdraw()
            training.plan, description = None, read_plan(plan)
            run = f"{training.study.run}-{digest(training.offer[1])}"
            training.participant = await self._run(
                lambda: Participant(training.data, description, plan.number, self._alone, run)
            )
            training.plan = plan
            if self._accepted is None:  # until now, the server could still have corrected its settings
                training.state.record.accept(training.study)
        ready = training.participant.ready()
        ready.holding = self.pending.header.ticket if self.pending else 0
        return pb.Up(ready=ready), None

    async def adopt_frozen(self, tensors: Tensors) -> None:
        participant = self.participant
        await self._run(lambda: participant.adopt_frozen(tensors))

    def start(self, header: pb.Task, tensors: Tensors) -> PendingTask:
        self.withdraw()
        training = self._training
        assert training is not None
        task = contents.read_task(header.kind, header.round, tensors, training.participant.problem)
        pending = self.pending = PendingTask(header)
        pending.response = self._run(lambda: _respond(training, pending, task))
        return pending

    async def save_model(self, tensors: Tensors, finish: pb.Finish) -> Path | None:
        """Write the final model, with this client's last accepted state."""
        self.withdraw()
        training, saved = self._training, self._saved
        if training is None or saved is None:
            return None
        participant, config = training.participant, training.data.config
        task = contents.read_task(TaskKind.EVALUATE, finish.round, tensors, participant.problem)

        def write(path: Path) -> None:
            model = participant.model(task, training.state.read(finish.accepted))
            write_saved_model(path, model, config, participant.problem.description)

        return await self._run(lambda: saved.write(training.study.run, write))

    def finish(self, finish: pb.Finish) -> None:
        """Forget the study, unless it failed after its start: then it may be resumed."""
        started = self._training is not None and self._training.plan is not None
        self.release()
        if self._accepted is not None:
            if self._accepted.study is not None:
                self._accepted.study.require_run(finish.run)
            if not (finish.failure and started):
                self._accepted.end()
        if finish.accepted:
            StateFiles(self._state, self._name, finish.run).mark_final(finish.accepted)

    def withdraw(self) -> None:
        if self.pending is not None:
            self.pending.withdrawn = True
            self.participant.cancelled.set()
            self.pending = None

    def release(self) -> None:
        """Drop the study's data and model. The next study reads the data anew."""
        self.withdraw()
        self._training = None

    def close(self) -> None:
        self.release()
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _read(
        self, welcome: pb.Welcome, options: ClientOptions, accepted: AcceptedStudy | None
    ) -> tuple[Config, Study]:
        kind, before = study_kind(welcome), accepted.study if accepted else None
        config, study = read_study(welcome.run, welcome.settings, options, before, kind)
        log.info("study %.8s asks for %s", welcome.run, describe_study(config, kind))
        return config, study

    def _run(self, work: Callable[[], T]) -> asyncio.Future[T]:
        return asyncio.get_running_loop().run_in_executor(self._thread, work)


def _same(one: tuple[str, str, ClientOptions], other: tuple[str, str, ClientOptions]) -> bool:
    """Of the options only the policy can change, and the others may hold data, which has no equality."""
    return one[:2] == other[:2] and one[2].policy == other[2].policy


def _respond(training: _Training, pending: PendingTask, task: Task) -> Response | None:
    participant, header = training.participant, pending.header
    participant.cancelled.clear()
    if pending.withdrawn:
        return None
    try:
        reply = participant.handle(task, training.state, header.accepted, header.keep)
    except CancelledError:
        return None
    except Exception as error:
        log.warning("round %d failed: %s", task.round, describe(error))
        reply = Failure(participant.number, public_reason(error))
    if isinstance(reply, Failure):
        return pb.Up(result=pb.Result(ticket=header.ticket, failure=reply.reason)), None
    return pb.Up(result=pb.Result(ticket=header.ticket)), Payload(reply)
