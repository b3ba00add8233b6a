"""The global model and the server's optimizer."""

import torch
from torch import Tensor

from fedopt.aggregators.base import Aggregate
from fedopt.backends.problem import Problem
from fedopt.core.errors import DivergedError, SettingsError, suggest
from fedopt.core.layout import Weights
from fedopt.core.messages import Tensors, is_finite, prefixed, under
from fedopt.core.threads import ParallelMap
from fedopt.data.examples import Examples
from fedopt.engine.settings import CLIENT_RATE, SERVER_RATE, STOPPING
from fedopt.engine.spec import ServerSpec
from fedopt.optim.base import Step
from fedopt.optim.schedules import PLATEAUS
from fedopt.training.personal import newcomer_weights

WORTH_THREADS = 50_000  # parameters; below that, waking a thread takes longer than the step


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
        """`examples` are any that the server holds. `validated`: whether it has validation data."""
        self._problem, self._spec, self._examples = problem, spec, examples
        self._watchers = spec.settings.watchers(spec.client_schedule)
        self._check(validated)
        self.weights = start or problem.layout.read(problem.model, problem.device)  # what clients train from
        self._result = self.weights  # after averaging, or going back to the best
        self._published: Weights | None = None
        self._averaged: list[Weights] = []
        self._best: list[Weights] = []  # none or one
        self._steps = 0  # fewer than the rounds, if some brought no update
        self._algorithm_state = spec.algorithm.server_init(problem)
        self._optimizer_state = spec.settings.optimizer.init(self.weights.parameters[None], problem.layout)
        self._progress = {key: rule.start() for key, rule in self._watchers.items()}

    @property
    def published(self) -> Weights:
        """The model that is evaluated and saved."""
        if self._published is None:
            self._published = newcomer_weights(self._result, self._problem, self._examples)
        return self._published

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
        change = self._problem.layout.whole_change(gradient)
        x = old.parameters.clone()[None]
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

    def observe(self, measured: dict[str, float]) -> bool:
        """Take note of a finished round's metrics, and say whether the run should stop early.

        If so, `published` may have gone back to an earlier model.
        """
        stopping = self._spec.settings.early_stopping
        keep_best = stopping is not None and stopping.restore_best
        for key, rule in self._watchers.items():
            if rule.monitor in measured:
                if (
                    rule.observe(measured[rule.monitor], self._progress[key])
                    and key == STOPPING
                    and keep_best
                ):
                    self._best = [self._result]
            elif "validation_loss" in measured:
                usable = [name for name in measured if name.startswith(("train_", "validation_"))]
                hint = suggest(rule.monitor, usable)
                raise SettingsError(f"{key}.monitor: this run has no figure '{rule.monitor}'. {hint}")
        if not self._plateaus(STOPPING):
            return False
        if self._best:
            self._result, self._published = self._best[0], None
        return True

    def state(self) -> Tensors:
        groups = {"optimizer": self._optimizer_state, "algorithm": self._algorithm_state, **self._progress}
        result = [] if self._result is self.weights else [self._result]
        for key, models in {"result": result, "averaged": self._averaged, "best": self._best}.items():
            groups |= {f"{key}/{index}": model._asdict() for index, model in enumerate(models)}
        state = {"steps": torch.tensor(self._steps), **prefixed("weights", self.weights._asdict())}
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
        self._averaged, self._best = _models("averaged", state), _models("best", state)
        self._optimizer_state, self._algorithm_state = under("optimizer", state), under("algorithm", state)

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
