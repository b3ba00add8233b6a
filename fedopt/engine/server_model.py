"""The global model and the server's optimizer."""

import math
import sys
from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from fedopt.aggregators.base import Aggregate
from fedopt.backends.problem import Problem
from fedopt.core.errors import DivergedError, InputError, SettingsError, suggest
from fedopt.core.layout import UPLOADED, Weights
from fedopt.core.messages import Tensors, is_finite, prefixed, under
from fedopt.core.threads import ParallelMap
from fedopt.data.examples import Examples
from fedopt.engine.calibration import OutputLayer
from fedopt.engine.settings import CLIENT_RATE, SERVER_RATE, STOPPING
from fedopt.engine.spec import ServerSpec
from fedopt.metrics.names import figure_name
from fedopt.optim.base import Step
from fedopt.optim.progress import Patience
from fedopt.optim.schedules import PLATEAUS
from fedopt.training.personal import newcomer_weights

WORTH_THREADS = 50_000  # parameters; below that, waking a thread takes longer than the step
KEEP_BEST, TEMPERATURE = "server.keep_best", "validation_temperature"


class ServerModel:
    """`weights` and `published` are replaced each round, never changed in place, so others may hold them."""

    def __init__(
        self,
        problem: Problem,
        spec: ServerSpec,
        start: Weights | None = None,
        examples: Examples | None = None,
        validated: bool = False,
    ) -> None:
        """`examples` are any that the server holds. `validated`: whether anyone has validation data."""
        self._problem, self._spec, self._examples = problem, spec, examples
        self._watchers = spec.settings.watchers(spec.client_schedule)
        self._metrics = [metric.dump() for metric in problem.named_metrics]
        self._check(validated)
        self.validated, settings = validated, spec.settings
        calibrates = settings.calibrate and validated and not spec.personalised
        self._output_layer = OutputLayer.find(problem) if calibrates else None
        stopping, self._chooser = settings.early_stopping, None  # the watcher whose best model is kept
        # Clients keep only their latest weights, which would not fit an earlier model of the server's.
        if (stopping is None or stopping.restore_best) and not (
            spec.keeps_own and problem.description.validation
        ):
            self._chooser = KEEP_BEST if settings.keep_best and validated else stopping and STOPPING
        if self._chooser == KEEP_BEST:
            monitor = "validation_calibrated_loss" if self.calibrates else "validation_loss"
            if stopping and stopping.monitor not in ("train_loss", "validation_loss"):
                monitor = stopping.monitor
            self._watchers[KEEP_BEST] = Patience(monitor=monitor)
        self.weights = start or problem.layout.read(problem.model, problem.device)  # what clients train from
        self._result = self.weights  # after averaging, or going back to the best
        self._published: Weights | None = None
        self._averaged: list[Weights] = []
        self._best: list[Weights] = []  # none or one
        self._best_round = -1  # unknown in a checkpoint of an earlier release
        self._steps = 0  # fewer than the rounds, if some brought no update
        self._algorithm_state = spec.algorithm.server_init(
            problem if start is None else replace(problem, model=problem.module_with(start))
        )
        self._optimizer_state = spec.settings.optimizer.init(self.weights.parameters[None], problem.layout)
        self._progress = {key: rule.start() for key, rule in self._watchers.items()}

    @property
    def published(self) -> Weights:
        """The model that is evaluated and saved."""
        if self._published is None:
            self._published = newcomer_weights(self._result, self._problem, self._examples)
        return self._published

    @property
    def algorithm_state(self) -> Tensors:
        """To read only."""
        return self._algorithm_state

    @property
    def converged(self) -> bool:
        """Whether the method says so."""
        return self._steps > 0 and self._spec.algorithm.converged(self._algorithm_state)

    @property
    def calibrates(self) -> bool:
        return self._output_layer is not None

    @property
    def best(self) -> Weights | None:
        """What `published` would be after `go_back`."""
        return newcomer_weights(self._best[0], self._problem, self._examples) if self._best else None

    @property
    def broadcast(self) -> Tensors:
        sent = self._spec.algorithm.broadcast(self._algorithm_state)
        if CLIENT_RATE not in self._progress:
            return sent
        return {**sent, PLATEAUS: torch.tensor([self._plateaus(CLIENT_RATE)])}

    def step(
        self, round: int, aggregate: Aggregate, loss: Tensor, population: int, parallel_map: ParallelMap = map
    ) -> None:
        spec, old = self._spec, self.weights
        optimizer, averaging = spec.settings.optimizer, spec.settings.averaging
        gradient = spec.algorithm.server_update(aggregate, self._algorithm_state, population)
        if not (isinstance(gradient, Mapping) and gradient.keys() >= set(UPLOADED)):
            raise InputError(
                f"`server_update` must return a dict with {', '.join(UPLOADED)}, such as "
                "`aggregate.tensors | {'delta': yours}`"
            )
        change = self._problem.layout.whole_change(gradient)
        x = old.parameters.clone()[None]
        spec.algorithm.server_prepare(x[0], self._algorithm_state)
        self._steps += 1
        lr = spec.settings.schedule.at(optimizer.lr, round, spec.rounds, self._plateaus(SERVER_RATE))
        parallel_map = parallel_map if x.numel() >= WORTH_THREADS else map
        step = Step(self._steps, lr, self._problem.layout, loss.view(1).to(x), parallel_map=parallel_map)
        optimizer.step(x, change.parameters.to(x).contiguous()[None], self._optimizer_state, step)
        if not is_finite(x):
            raise DivergedError("the server's step made the model infinite or NaN")
        counters = old.counters - change.counters.round().to(old.counters)
        latest = self.weights = Weights(x[0], old.buffers - change.buffers, counters)
        if (solution := optimizer.solution(x, self._optimizer_state)) is not x:
            latest = latest._replace(parameters=solution[0])
        if averaging:
            latest, self._averaged = averaging.advance(self._averaged, latest, round)
        self._result, self._published = latest, None

    def begin(self, measured: Mapping[str, float]) -> None:
        """Take note of the validation before round 1: under `keep_best`, training has to beat it."""
        for key in self._watchers:
            self._watched(key, measured)  # which refuses a figure that the run does not have
        if self._chooser == KEEP_BEST:
            self._note(KEEP_BEST, measured, 0)

    def observe(self, measured: Mapping[str, float], round: int = -1) -> bool:
        """Take note of a finished round's metrics, and say whether the run should stop early."""
        for key in self._watchers:
            self._note(key, measured, round)
        return bool(self._plateaus(STOPPING))

    def compare_with(self, measured: Mapping[str, float]) -> None:
        """From now on, validation figures have to beat these. Without any, the next ones are the best."""
        for key, rule in self._watchers.items():
            if rule.monitor != "train_loss" and not math.isinf(self._progress[key]["best"]):
                value, metrics = self._watched(key, measured), self._metrics
                self._progress[key]["best"].fill_(
                    sys.float_info.max if value is None else rule.cost(value, metrics)
                )

    def go_back(self) -> int | None:
        """At the run's end: publish the best model, if the settings ask for that, and return its round."""
        if not (self._best and (self._plateaus(STOPPING) or self._chooser == KEEP_BEST)):
            return None
        self._result, self._published = self._best[0], None
        return self._best_round

    def calibrate(self, measured: Mapping[str, float]) -> float | None:
        """At the run's end: apply and return the temperature that the published model's validation found."""
        if self._output_layer is None or TEMPERATURE not in measured:
            return None
        self._result, self._published = self._output_layer.tempered(self._result, measured[TEMPERATURE]), None
        return measured[TEMPERATURE]

    def state(self) -> Tensors:
        groups = {"optimizer": self._optimizer_state, "algorithm": self._algorithm_state, **self._progress}
        result = [] if self._result is self.weights else [self._result]
        for key, models in {"result": result, "averaged": self._averaged, "best": self._best}.items():
            groups |= {f"{key}/{index}": model._asdict() for index, model in enumerate(models)}
        state = {
            "best_round": torch.tensor(self._best_round),
            "steps": torch.tensor(self._steps),
            **prefixed("weights", self.weights._asdict()),
        }
        for key, tensors in groups.items():
            state |= prefixed(key, {name: tensor.clone() for name, tensor in tensors.items()})
        return state

    def restore(self, state: Tensors) -> None:
        self._progress = {key: under(key, state) for key in self._watchers}  # in float64, on the CPU
        state = {
            k: t.to(self._problem.device) for k, t in state.items() if k.split("/")[0] not in self._progress
        }
        self.weights, self._steps = Weights(**under("weights", state)), int(state["steps"])
        self._result, self._published = (*_models("result", state), self.weights)[0], None
        self._best_round = int(state.get("best_round", -1))
        self._averaged, self._best = _models("averaged", state), _models("best", state)
        self._optimizer_state, self._algorithm_state = under("optimizer", state), under("algorithm", state)

    def _watched(self, key: str, measured: Mapping[str, float]) -> float | None:
        """The figure that a watcher reads, if this round has it."""
        monitor = figure_name(self._watchers[key].monitor)
        if monitor in measured:
            return measured[monitor]
        # One that has been seen may be missing for a round, as AUC is without the one site with positives.
        if (
            "validation_loss" in measured
            and monitor != "train_loss"
            and math.isinf(self._progress[key]["best"])
        ):
            usable = [name for name in measured if name != TEMPERATURE]
            raise SettingsError(
                f"{key}.monitor: this run has no figure '{monitor}'. {suggest(monitor, usable)}"
            )
        return None

    def _note(self, key: str, measured: Mapping[str, float], round: int) -> None:
        if (value := self._watched(key, measured)) is None:
            return
        is_best = self._watchers[key].observe(value, self._progress[key], self._metrics)
        if is_best and key == self._chooser:
            self._best, self._best_round = [self._result], round

    def _plateaus(self, key: str) -> int:
        return int(self._progress[key]["plateaus"]) if key in self._progress else 0

    def _check(self, validated: bool) -> None:
        """What settings alone cannot tell."""
        for key, rule in self._watchers.items():
            if rule.monitor == "train_loss":
                continue
            if not validated:
                raise SettingsError(
                    f"{key}: it watches {rule.monitor}, and there is no validation data. "
                    f"Hold some back with data.validation=0.1, or set {key}.monitor=train_loss."
                )
            if not self._spec.evaluate_every:
                raise SettingsError(
                    f"{key}: it watches {rule.monitor}, which evaluate_every=0 never measures"
                )


def _models(key: str, state: Tensors) -> list[Weights]:
    count = len(under(key, state)) // len(Weights._fields)
    return [Weights(**under(f"{key}/{index}", state)) for index in range(count)]
