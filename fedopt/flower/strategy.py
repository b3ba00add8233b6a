"""fedopt's server side for ClientApps that know nothing of fedopt."""

from __future__ import annotations

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import nn

from fedopt.algorithms.base import CLIENT_HOOKS
from fedopt.backends.problem import Problem
from fedopt.config.builder import build
from fedopt.config.resolve import resolve
from fedopt.core.errors import InputError, RunError, SettingsError
from fedopt.core.layout import UPLOADED
from fedopt.core.messages import Failure, Reply, Task, Updates
from fedopt.data.description import Description
from fedopt.engine.server_model import ServerModel
from fedopt.engine.strategy import RoundStrategy
from fedopt.engine.validator import MOST_EXAMPLES
from fedopt.executors.base import Executor
from fedopt.flower.arrays import ArrayMap
from fedopt.flower.records import reason_of

log = logging.getLogger("flwr")

# Flower's own loop decides these.
DECIDED_BY_FLOWER = {
    "clients_per_round": "fraction_train",
    "sampler": "fraction_train",
    "deadline": "start(timeout=)",
    "warm_start": "start(initial_arrays=)",
    "early_stopping": "fedopt.flower.server_app",
}


class Strategy(FedAvg):
    """Flower's FedAvg, with fedopt's checks, aggregators and server optimizers in place of its mean.

    Args:
        model: the clients' architecture, which tells parameters from buffers. It is not changed.
        algorithm: a preset that asks nothing special of clients, such as `ida` or `fedadam`.
        server: the `server` section of a config.
        rounds: what a schedule plans for. `start` sets it.
        classes: how many there are, for an aggregator that weighs by accuracy.
        loss_key, accuracy_key: the clients' training metrics, for the parts that need them.
        options: those of Flower's FedAvg, such as `fraction_train`.
    """

    def __init__(
        self,
        model: nn.Module,
        algorithm: str | Mapping[str, Any] = "fedavg",
        server: Mapping[str, Any] | None = None,
        *,
        rounds: int = 100,
        classes: int = 0,
        loss_key: str = "train_loss",
        accuracy_key: str = "train_accuracy",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        for key in DECIDED_BY_FLOWER.keys() & (server or {}):
            raise SettingsError(f"server.{key}: Flower's loop decides this; use {DECIDED_BY_FLOWER[key]}")
        self._settings = {"model": model, "algorithm": algorithm, "server": server or {}, "device": "cpu"}
        self._description = Description(classes=tuple(map(str, range(classes))), outputs=max(classes, 1))
        self._loss_key, self._accuracy_key = loss_key, accuracy_key
        self.refused: dict[int, dict[int, str]] = {}  # by round, then by node: why it was left out
        self.shares: dict[int, dict[int, float]] = {}  # likewise: its weight, where the rule has weights
        self._model: ServerModel
        self._reset(rounds)

    def _reset(self, rounds: int) -> None:
        config = resolve({**self._settings, "rounds": rounds})
        if any(map(config.algorithm.hook, CLIENT_HOOKS)):
            raise SettingsError(
                f"algorithm: {config.algorithm.name} changes what clients do, which a strategy cannot. "
                "Run it with fedopt.flower.server_app and client_app."
            )
        if config.server.aggregator.needs_accuracy and not self._description.classes:
            raise SettingsError("server.aggregator: it weighs by accuracy, so give the strategy `classes`")
        experiment = build(config, self._description)
        self._problem, self._spec = experiment.problem, experiment.server
        self._returned: dict[str, bytes] = {}

    def start(
        self, grid: Grid, initial_arrays: ArrayRecord, num_rounds: int = 3, *args: Any, **options: Any
    ) -> Result:
        self._reset(num_rounds)
        self.refused, self.shares = {}, {}
        return super().start(grid, initial_arrays, num_rounds, *args, **options)

    def summary(self) -> None:
        server = self._spec.settings
        log.info("\t├──> fedopt: %s, then %s", server.aggregator.dump(), server.optimizer.dump())
        super().summary()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        problem = self._problem
        if _contents(arrays) != self._returned:  # the initial model, or one that a wrapper has changed
            self._map = ArrayMap(problem.model, problem.layout, arrays)
            weights = self._map.read(arrays)
            if self._returned:
                self._model.weights = weights
            else:
                problem.layout.write(weights, problem.model)
                self._model = ServerModel(problem, self._spec)
        # Under averaging, Flower holds the average, and clients train from the latest model.
        self._sent = self._map.write(self._model.weights)
        messages = list(super().configure_train(server_round, self._sent, config, grid))
        self._nodes = sorted(message.metadata.dst_node_id for message in messages)
        if messages:
            self._spec.settings.aggregator.check_run(problem, len(messages))
        return messages

    @torch.no_grad()
    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        if not self._nodes:
            return None, None
        model, nodes = self._model, self._nodes
        keys = {"examples": self.weighted_by_key, "loss": self._loss_key}
        if self._spec.settings.aggregator.needs_accuracy:
            keys["accuracy"] = self._accuracy_key
        received = _Received(self._problem, self._map, self._sent, nodes, replies, keys)
        try:
            collected = RoundStrategy.of(self._problem, self._spec, received, len(nodes)).collect(
                Task(server_round, model.weights)
            )
            assert collected.aggregate is not None and collected.loss is not None
            known = received.with_loss.issuperset(collected.accepted)
            loss = torch.as_tensor(collected.loss if known else math.nan, dtype=torch.float64)
            model.step(server_round, collected.aggregate, loss, len(nodes))
        except RunError as error:
            raise type(error)(f"round {server_round} failed: {error}") from error.__cause__
        model.observe({"train_loss": float(loss)} if known else {})

        accepted = [nodes[client] for client in collected.accepted]
        self.refused[server_round] = {nodes[client]: why for client, why in collected.refused.items()}
        if (shares := collected.aggregate.shares) is not None:
            self.shares[server_round] = dict(zip(accepted, shares.tolist(), strict=True))
        arrays = self._map.write(model.published)
        self._returned = _contents(arrays)
        contents = [received.messages[node].content for node in accepted]
        return arrays, self.train_metrics_aggr_fn(contents, self.weighted_by_key)


def _contents(arrays: ArrayRecord) -> dict[str, bytes]:
    return {key: array.data for key, array in arrays.items()}


class _Received(Executor):
    """The replies that Flower has collected, as one round of an executor."""

    def __init__(
        self,
        problem: Problem,
        arrays: ArrayMap,
        sent: ArrayRecord,
        nodes: list[int],
        replies: Iterable[Message],
        keys: dict[str, str],
    ) -> None:
        self._problem, self._map, self._nodes, self._keys = problem, arrays, nodes, keys
        self._start = arrays.read(sent)  # as clients saw it, which for narrow floats is rounded
        self.population = len(nodes)
        self.messages = {reply.metadata.src_node_id: reply for reply in replies}
        self.with_loss: set[int] = set()

    def name(self, client: int) -> str:
        return f"node {self._nodes[client]}"

    def submit(self, task: Task, clients: np.ndarray) -> Iterator[Reply]:
        for client, node in enumerate(self._nodes):
            if (message := self.messages.get(node)) is None:
                continue
            try:
                yield self._read(task.round, client, message)
            except InputError as error:
                yield Failure(client, str(error))

    def _read(self, round: int, client: int, message: Message) -> Updates:
        if message.has_error():
            raise InputError(reason_of(message))
        arrays, metrics = message.content.array_records, message.content.metric_records
        if (len(arrays), len(metrics)) != (1, 1):
            raise InputError(
                f"it sent {len(arrays)} ArrayRecords and {len(metrics)} MetricRecords, not one of each"
            )
        (record,), (reported,) = arrays.values(), metrics.values()

        def metric(stat: str) -> float:
            if not isinstance(value := reported.get(self._keys[stat]), int | float):
                raise InputError(f"its metrics have no number '{self._keys[stat]}'")
            return value

        examples = metric("examples")
        if not (abs(examples) <= MOST_EXAMPLES and examples == int(examples)):
            raise InputError(f"it claims {examples} examples")
        stats = {"loss": 0.0}
        if self._keys["loss"] in reported:
            stats["loss"] = metric("loss")
            self.with_loss.add(client)
        if "accuracy" in self._keys:
            stats["accuracy"] = metric("accuracy")
        pairs = zip(self._start, self._map.read(record, exact=True), strict=True)
        # A constant mask of infinities has not changed, although inf - inf is NaN.
        changes = [(start - end).masked_fill_(start == end, 0)[None] for start, end in pairs]
        return Updates(
            round,
            [client],
            torch.tensor([int(examples)]),
            dict(zip(UPLOADED, changes, strict=True)),
            {name: torch.tensor([value], dtype=self._problem.layout.dtype) for name, value in stats.items()},
        )
