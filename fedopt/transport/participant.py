"""One client's side of a run, whatever carries its messages."""

from __future__ import annotations

import logging
import threading
from pathlib import Path
from typing import NamedTuple

import torch

from fedopt.config.builder import build
from fedopt.config.schema import Config
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.layout import Weights
from fedopt.core.messages import Failure, FailureKind, Task, Tensors
from fedopt.data.description import Description
from fedopt.data.federation import federate
from fedopt.data.population import Population
from fedopt.data.sites import Misfit, Summary, site_populations
from fedopt.training.dispatcher import Dispatcher
from fedopt.training.personal import personal_weights
from fedopt.training.trainer import Outcome
from fedopt.transport.contents import frozen_tensors
from fedopt.transport.host import site_source
from fedopt.transport.settings import Own

log = logging.getLogger(__name__)


class Share(NamedTuple):
    """One client's examples."""

    description: Description
    train: Population
    test: Population | None


class Holdings:
    """A client's data, before the parties have agreed on a description."""

    def __init__(self, config: Config, own: Own, name: str, tested: Path | None = None) -> None:
        """`tested` is a file in which a site notes its test examples for a later start."""
        self.config, self._name, self._tested = config, name, tested
        source = site_source(config)
        if problem := wrong_kind_of_client(source is not None, own.partition):
            raise SettingsError(problem)
        self._site = None
        if source and own.data:
            self._site = source.open_site(own.data, name, config.seed, own.data_settings)

    @property
    def is_site(self) -> bool:
        return self._site is not None

    def summary(self) -> Summary:
        if self._site is None:
            raise InputError("the server asks for a summary, and this client has no data of its own")
        return self._site.summary()

    def share(self, description: Description, number: int) -> Share:
        config = self.config
        if self._site is None:
            federation = federate(config.data, config.partition, config.seed)
            if federation.description.dump() != description.dump() or number >= len(federation.train):
                raise SettingsError(f"data: this client's {config.data.name} data is not the server's")
            held = federation.local_test
            # Its own description also has the class counts, which do not travel.
            return Share(
                federation.description,
                federation.train.only(number),
                None if held is None else held.only(number),
            )
        train, test = site_populations(self._site, description, config, self._name, number, self._tested)
        return Share(description, train, test)


class Participant:
    """Keeps nothing between tasks. `memory` is what `handle` gave with the last update that counted."""

    def __init__(
        self, holdings: Holdings, description: Description, number: int, alone: bool = False
    ) -> None:
        """`alone`: no other thread of the process computes while it trains."""
        description, train, test = holdings.share(description, number)
        self.number, self.examples = number, len(train.order)
        experiment = build(holdings.config, description, train.examples)
        self.problem = problem = experiment.problem
        self.has_test = test is not None and len(test.order) > 0
        self.cancelled = threading.Event()  # set it to make `handle` raise CancelledError
        self._spec, self._alone = experiment.training(number + 1, holdings.is_site), alone
        self._train = train.to(problem.device, problem.input_dtype)
        self._test = None if test is None else test.to(problem.device, problem.input_dtype)
        self._start()

    def adopt_frozen(self, tensors: Tensors) -> None:
        """Take the server's frozen weights in place of those that were built here."""
        own = frozen_tensors(self.problem)
        if {k: t.shape for k, t in own.items()} != {k: t.shape for k, t in tensors.items()}:
            raise ValueError("the frozen weights do not fit the model")
        for name, tensor in own.items():
            tensor.copy_(tensors[name])
        self._start()

    def handle(self, task: Task, memory: Tensors) -> Outcome:
        """A failure's reason comes back fit to leave the site."""
        outcome = self._dispatcher.handle(task, self.number, memory)
        if not isinstance(failure := outcome.reply, Failure):
            return outcome
        log.warning("round %d: training failed: %s", task.round, failure.reason)
        plain = failure.kind == FailureKind.UNUSABLE_DATA
        return Outcome(Failure(self.number, failure.reason if plain else public_reason(failure.error)), {})

    def model(self, weights: Weights, memory: Tensors) -> torch.nn.Module:
        return self.problem.module_with(personal_weights(weights, memory, self.problem.layout)).eval()

    def _start(self) -> None:
        self._dispatcher = Dispatcher(self.problem, self._spec, self._train, self._test)
        self._dispatcher.trainer.cancelled, self._dispatcher.trainer.alone = self.cancelled, self._alone


def wrong_kind_of_client(at_sites: bool, partition: int | None) -> str | None:
    if at_sites and partition is not None:
        return "in this run each site brings its own data: give --data PATH and no --partition"
    if not at_sites and partition is None:
        return "in this run each client takes a share of one data set: give --partition INDEX"
    return None


def public_reason(error: BaseException | None) -> str:
    """An exception's text can quote the data, so of most only the type leaves the site."""
    if isinstance(error, SettingsError):
        return str(error)
    if isinstance(error, Misfit) and error.public:
        return error.public
    return f"it failed{f' with {type(error).__name__}' if error else ''}; see its own log"
