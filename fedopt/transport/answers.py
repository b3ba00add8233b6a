"""A site's answers to the studies that do not train."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from pydantic import NonNegativeInt

from fedopt.core.errors import InputError, SettingsError
from fedopt.core.messages import Failure, Task, TaskKind, Tensors
from fedopt.core.parts import Settings
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.data.examples import Sample, TensorExamples
from fedopt.data.federation import federate
from fedopt.data.joined import join
from fedopt.data.profile import MIN_COUNT
from fedopt.data.sites import Misfit, Site, SiteExamples, Summary
from fedopt.metrics.sums import bounded
from fedopt.models.copying import clone
from fedopt.transport.participant import ClientData, Participant
from fedopt.transport.queries import Query, QueryAnswer


class EvaluationRequest(Settings):
    description: Description
    class_counts: tuple[NonNegativeInt, ...] = ()  # only if the loss is weighted by them
    study: str | None = None  # the id of the deployed run that trained the model
    numbers: dict[str, NonNegativeInt] = {}  # of its sites
    all_rows: tuple[str, ...] = ()  # the sites that score their training rows too


def answer_query(query: Query, data: ClientData, state: Path | None, memory: Tensors) -> QueryAnswer:
    """All that leaves the site.

    Args:
        query: what the server asks.
        data: the site's, read by the study's settings.
        state: a folder of the site's that outlasts the study; None to leave no trace.
        memory: the site's last client state in the run whose model is to be scored.
    """
    return _describe(data, state) if query.kind == "describe" else _evaluate(query, data, memory)


def _describe(data: ClientData, state: Path | None) -> QueryAnswer:
    from fedopt.analysis.describing import profile_client, profile_site

    config, number = data.config, data.options.partition or 0
    if data.site is not None:
        profile = profile_site(data.site, config.data, state)
    else:
        whole = federate(config.data, config.partition, config.seed)
        if number >= len(whole.train):
            raise SettingsError(f"--partition {number}: the data has partitions 0 to {len(whole.train) - 1}")
        profile = profile_client(whole.description, number, whole.train, whole.local_test)
        data.rules.require_examples(profile.rows or 0)
    return QueryAnswer(profile.model_dump(mode="json", exclude_defaults=True))


def _evaluate(query: Query, data: ClientData, memory: Tensors) -> QueryAnswer:
    request = validate(EvaluationRequest, query.request, "the request")
    if data.site is not None and data.name in request.all_rows:
        if data.config.finetune is not None or data.config.extensions:
            raise SettingsError("--all-rows: this model is fine-tuned or protected at the sites")
        data.site = _AllTested(data.site, getattr(data.config.data, "min_count", MIN_COUNT))
    number = request.numbers.get(data.name, 0) if data.is_site else data.options.partition or 0
    description = request.description.model_copy(update={"class_counts": request.class_counts})
    participant = Participant(data, description, number, alone=True)
    problem = participant.problem
    try:
        (model := clone(problem.model)).load_state_dict(query.tensors)
    except RuntimeError as error:
        reason = "its model is not the one that the server has trained"
        raise Misfit(f"{reason}: {error!s:.600}", reason) from None
    if frozen := {name: own.detach() for name, own in model.named_parameters() if not own.requires_grad}:
        participant.adopt_frozen(frozen)
    if not participant.has_test:
        return QueryAnswer()
    task = Task(data.config.rounds, problem.layout.read(model, problem.device), kind=TaskKind.EVALUATE)
    if isinstance(sums := participant.handle(task, _FinalState(memory), task.round), Failure):
        raise InputError(sums.reason)
    return QueryAnswer(tensors=bounded(sums))


@dataclass(frozen=True)
class _FinalState:
    memory: Tensors

    def read(self, round: int) -> Tensors:
        return self.memory

    def write(self, round: int, state: Tensors, keep: Collection[int]) -> None:
        """An evaluation leaves the site's state as it was."""


@dataclass(frozen=True)
class _AllTested:
    """A site that has not trained, so that all its examples can test."""

    site: Site
    least: int  # people

    @property
    def examples(self) -> int:
        return self.site.examples

    def summary(self) -> Summary:
        return self.site.summary()

    def split(self, description: Description) -> SiteExamples:
        own = self.site.split(description)
        if own.keys is not None and len(np.unique(own.keys)) < self.least:
            return own
        train = own.train
        if isinstance(train, TensorExamples):  # test figures are unweighted
            train = TensorExamples(Sample(*train.whole[:2]))
        return SiteExamples(own.train, join([each for each in (train, own.test) if each]))
