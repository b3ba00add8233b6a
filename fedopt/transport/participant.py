"""One client's side of a run, whatever carries its messages."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

import torch

from fedopt.backends.effects.state import ModuleState
from fedopt.backends.effects.storage import MODULE_STATE, from_rows
from fedopt.config.builder import build
from fedopt.config.schema import Config
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.messages import Failure, FailureKind, Task, Tensors
from fedopt.data.description import Description
from fedopt.data.federation import federate
from fedopt.data.population import Population
from fedopt.data.sites import Misfit, Site, Summary, site_populations
from fedopt.training.dispatcher import Dispatcher
from fedopt.training.personal import personal_weights
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import ProtocolError
from fedopt.transport.contents import frozen_digest, frozen_tensors, reply_tensors, signature
from fedopt.transport.server_setup import site_source
from fedopt.transport.settings import ClientOptions

log = logging.getLogger(__name__)


class StateVersions(Protocol):
    """Where a client keeps its state, with a version for each round that the server may still refer to."""

    def read(self, round: int) -> Tensors:
        """Empty if there is no such version."""

    def write(self, round: int, state: Tensors, keep: Collection[int]) -> None:
        """Add a version, and delete all others but those in `keep`."""


class ClientData:
    """A client's data, before the parties have agreed on a description."""

    def __init__(self, config: Config, options: ClientOptions, name: str, tested: Path | None = None) -> None:
        """`tested` is the file of digests by which a restarted site holds out the same test examples."""
        self.config, self.options, self.name, self._tested = config, options, name, tested
        self.rules = options.policy.data_rules
        source = site_source(config)
        if mismatch := wrong_kind_of_client(source is not None, options.partition):
            raise SettingsError(mismatch)
        self.site: Site | None = None
        if options.data is not None:
            options.policy.check_source(source)
            if source is not None:
                self.site = source.open_site(options.data, name, config.seed, options.data_settings)
                self.rules.require_examples(self.site.examples)

    @property
    def is_site(self) -> bool:
        return self.site is not None

    def summary(self) -> Summary:
        if self.site is None:
            raise InputError("the server asks for a summary, and this client has no data of its own")
        return self.site.summary()

    def share(
        self, description: Description, number: int
    ) -> tuple[Description, Population, Population | None]:
        """The description to build the model from, and the training and test examples of client `number`."""
        config = self.config
        if self.site is None:
            federation = federate(config.data, config.partition, config.seed)
            if federation.description.dump() != description.dump() or number >= len(federation.train):
                raise SettingsError(f"data: this client's {config.data.name} data is not the server's")
            test = None if federation.local_test is None else federation.local_test.only(number)
            # Its own description also has the class counts, which do not travel.
            return federation.description, federation.train.only(number), test
        train, test = site_populations(self.site, description, config, self.name, number, self._tested)
        return description, train, test


class Participant:
    """Trains and evaluates for one client. It keeps nothing between tasks."""

    def __init__(self, data: ClientData, description: Description, number: int, alone: bool = False) -> None:
        """`alone`: no other thread of the process computes while it trains."""
        description, train, test = data.share(description, number)
        self.number, self.examples = number, len(train.order)
        data.rules.require_examples(self.examples)
        self.experiment = experiment = build(data.config, description, train.examples)
        self.problem = problem = experiment.problem
        self.has_test = test is not None and len(test.order) > 0
        self.cancelled = threading.Event()  # set it to make `handle` raise CancelledError
        self._spec, self._alone = experiment.training(number + 1, data.is_site), alone
        self._train = train.to(problem.device, problem.input_dtype)
        self._test = None if test is None else test.to(problem.device, problem.input_dtype)
        self._start()

    def ready(self) -> pb.Ready:
        return pb.Ready(
            signature=signature(self.problem), frozen_digest=self.frozen_digest, has_test=self.has_test
        )

    def adopt_frozen(self, tensors: Tensors) -> None:
        """Take the server's frozen weights in place of those that were built here."""
        own = frozen_tensors(self.problem)
        if {k: t.shape for k, t in own.items()} != {k: t.shape for k, t in tensors.items()}:
            raise ProtocolError("the frozen weights do not fit the model")
        for name, tensor in own.items():
            tensor.copy_(tensors[name])
        self._start()

    def handle(
        self, task: Task, versions: StateVersions, accepted: int, keep: Collection[int] = ()
    ) -> Tensors | Failure:
        """The reply's tensors, or a failure whose reason quotes no data.

        New state is stored before its update leaves, and is used only once the server says that it accepted
        that update. So a kill at any moment, on either side, leaves the two in agreement.

        Args:
            task: what the server asks for.
            versions: the client's state.
            accepted: the last round in which the server accepted this client's update, or 0.
            keep: earlier such rounds, to which a resumed server may go back.
        """
        memory = versions.read(accepted)
        outcome = self._dispatcher.handle(task, self.number, memory)
        if isinstance(reply := outcome.reply, Failure):
            log.warning("round %d: training failed: %s", task.round, reply.reason)
            harmless = reply.kind == FailureKind.UNUSABLE_DATA
            return Failure(self.number, reply.reason if harmless else public_reason(reply.error))
        if outcome.memory:
            if accepted and not memory:
                log.warning("the state of round %d is not in %s, so it starts afresh", accepted, versions)
            versions.write(task.round, outcome.memory, [accepted, *keep])
        return reply_tensors(reply)

    def model(self, task: Task, memory: Tensors) -> torch.nn.Module:
        """The task's weights, with the personal tensors and the module state in the client's `memory`."""
        model = self.problem.module_with(personal_weights(task.weights, memory, self.problem.layout))
        if (state := from_rows(MODULE_STATE, memory, 1)[0]) is not None:
            ModuleState(model, self.problem).load(state)
        return model.eval()

    def _start(self) -> None:
        self.frozen_digest = frozen_digest(self.problem)
        self._dispatcher = Dispatcher(self.problem, self._spec, self._train, self._test)
        self._dispatcher.trainer.cancelled, self._dispatcher.trainer.alone = self.cancelled, self._alone


def wrong_kind_of_client(at_sites: bool, partition: int | None) -> str | None:
    if at_sites and partition is not None:
        return "in this run each site brings its own data: give --data PATH and no --partition"
    if not at_sites and partition is None:
        return "in this run each client takes a share of one data set: give --partition INDEX"
    return None


def public_reason(error: BaseException | None) -> str:
    """What may leave the site of an error. For most that is only the type, as the text can quote data."""
    if isinstance(error, SettingsError):
        return str(error)
    if isinstance(error, Misfit) and error.public:
        return error.public
    return f"it failed{f' with {type(error).__name__}' if error else ''}; see its own log"
