"""One client's side of a run, whatever carries its messages."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection
from typing import Protocol

import torch

from fedopt.config.builder import build, federation_of
from fedopt.config.schema import Config
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.identity import Identity
from fedopt.core.messages import Answers, Failure, FailureKind, Task, TaskKind, Tensors
from fedopt.data.description import Description
from fedopt.data.own_site import open_own_site
from fedopt.data.population import ClientSplits
from fedopt.data.rules import PolicyRefusal
from fedopt.data.sites import Misfit, Site, Summary, Tested, site_populations
from fedopt.engine import extension as extensions
from fedopt.engine.extension import Handler
from fedopt.training.dispatcher import Dispatcher
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import ProtocolError
from fedopt.transport.contents import frozen_digest, frozen_tensors, reply_tensors, signature
from fedopt.transport.identity import CertificateIdentity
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

    def __init__(
        self, config: Config, options: ClientOptions, name: str, tested: Tested | None = None
    ) -> None:
        self.config, self.options, self.name, self._tested = config, options, name, tested
        self.rules = options.policy.data_rules
        source = site_source(config)
        if mismatch := wrong_kind_of_client(source is not None, options.partition):
            raise SettingsError(mismatch)
        self.site: Site | None = None
        if options.data is not None:
            options.policy.check_source(source)
            if source is not None:
                self.site = open_own_site(source, options.data, name, config.seed, options.data_settings)
                self.rules.require_examples(self.site.examples)

    @property
    def is_site(self) -> bool:
        return self.site is not None

    def summary(self) -> Summary:
        if self.site is None:
            raise InputError("the server asks for a summary, and this client has no data of its own")
        self.options.policy.check_summary()
        return self.site.summary()

    def count(self) -> int:
        """Its examples, for the server. 0 where the study hides that."""
        return 0 if self.site is None or self.config.hides_clients else self.site.examples

    def share(self, description: Description, number: int) -> tuple[Description, ClientSplits]:
        """The description to build the model from, and the examples of client `number`."""
        config = self.config
        if self.site is not None:
            return description, site_populations(
                self.site, description, config, self.name, number, self._tested
            )
        federation = federation_of(config)
        if federation.description.dump() != description.dump() or number >= len(federation.train):
            raise SettingsError(f"data: this client's {config.data.name} data is not the server's")
        # Its own description also has the class counts, which do not travel.
        return federation.description, federation.at_clients.only(number)


class Participant:
    """Trains and evaluates for one client."""

    def __init__(
        self, data: ClientData, description: Description, number: int, alone: bool = False, run: str = ""
    ) -> None:
        """`alone`: no other thread of the process computes while it trains.

        `run` is the same only for clients that were shown one study with the same settings.
        """
        config, options = data.config, data.options
        description, splits = data.share(description, number)
        self.number, self.examples = number, len(splits.train.order)
        held = sum(len(split.order) for split in splits[1:] if split is not None)
        data.rules.require_examples(self.examples or held)  # an unseen client may only be tested
        self.experiment = experiment = build(config, description, splits.train.examples)
        self.problem = problem = experiment.problem
        self.has_test = held > 0 or config.hides_clients
        self.cancelled = threading.Event()  # set it to make `handle` raise CancelledError
        self._spec, self._alone = experiment.training(number + 1, data.is_site), alone
        self._splits = splits.to(problem.device, problem.input_dtype)
        self._start()
        self._handle: Handler = lambda *arguments: self._dispatcher.handle(*arguments)  # `_start` replaces it
        for extension in config.extensions:
            identity = CertificateIdentity(options.credentials) if options.credentials else Identity()
            demands = options.policy.budget, options.policy.least_cohort
            site = extensions.Site(
                run,
                identity,
                experiment.server,
                options.state,
                data.name,
                config,
                *demands,
                description=description,
            )
            try:
                self._handle = extension.wrap_client(self._handle, site)
            except SettingsError as error:
                raise PolicyRefusal(str(error)) from None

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
        state = {} if task.kind == TaskKind.KEY_EXCHANGE else versions.read(accepted)
        outcome = self._handle(task, self.number, state)
        if isinstance(reply := outcome.reply, Failure):
            log.warning(
                "round %d: %s failed: %s",
                task.round,
                "training" if task.kind == TaskKind.TRAIN else task.kind,
                reply.reason,
            )
            harmless = reply.kind in (FailureKind.UNUSABLE_DATA, FailureKind.REFUSED)
            return Failure(self.number, reply.reason if harmless else public_reason(reply.error))
        if outcome.memory:
            if accepted and not state:
                log.warning("the state of round %d is not in %s, so it starts afresh", accepted, versions)
            versions.write(task.round, outcome.memory, [accepted, *keep])
        assert not isinstance(reply, Answers)  # only simulated clients answer together
        return reply_tensors(reply)

    def model(self, task: Task, state: Tensors) -> torch.nn.Module:
        """This client's own model for the task's weights, as it is evaluated."""
        self.cancelled.clear()
        return self._dispatcher.personalizer.module(task, self.number, state)

    def _start(self) -> None:
        self.frozen_digest = frozen_digest(self.problem)
        train, test, validation = self._splits
        self._dispatcher = Dispatcher(self.problem, self._spec, train, test, validation=validation)
        self._dispatcher.run_with(self.cancelled, self._alone)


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
