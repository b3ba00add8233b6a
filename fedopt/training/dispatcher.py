"""Answers every kind of task, in a simulation and at a deployed client alike."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fedopt.backends.problem import Problem
from fedopt.core.messages import Answer, Task, TaskKind, Tensors
from fedopt.data.population import Population
from fedopt.training.evaluator import Evaluator
from fedopt.training.personal import personal_weights
from fedopt.training.spec import TrainingSpec
from fedopt.training.trainer import Outcome, Trainer


class Dispatcher:
    """For whichever clients' data it holds, on the problem's device. It keeps nothing between tasks."""

    def __init__(
        self,
        problem: Problem,
        spec: TrainingSpec,
        train: Population,
        test: Population | None,
        cohort: int = 1,
        validation: Population | None = None,
    ) -> None:
        """`cohort` is how many clients one thread can expect in a round."""
        self._problem, self._spec, self._train = problem, spec, train
        self.trainer, self._evaluator = Trainer(problem, spec, train, cohort), Evaluator(problem, spec.stack)
        self._handlers: dict[TaskKind, Callable[[Task, np.ndarray, Tensors], list[Outcome]]] = {
            TaskKind.TRAIN: self.trainer.train,
            TaskKind.EVALUATE: partial(self._evaluate, test),
            TaskKind.VALIDATE: partial(self._evaluate, validation),
            TaskKind.TRAIN_LOSS: self._train_loss,
            TaskKind.COUNT: self._count,
        }

    def handle(self, task: Task, client: int, memory: Tensors) -> Outcome:
        """`memory` is what came with the client's last update that the server accepted."""
        (outcome,) = self._handlers[task.kind](task, np.array([client]), memory)
        return outcome

    def _evaluate(
        self, held: Population | None, task: Task, clients: np.ndarray, memory: Tensors
    ) -> list[Outcome]:
        return [Outcome(Answer(int(clients[0]), self._sums(held, task, int(clients[0]), memory)), {})]

    def _train_loss(self, task: Task, clients: np.ndarray, memory: Tensors) -> list[Outcome]:
        sums = self._sums(self._train, task, int(clients[0]), memory)
        mean = {"loss": sums["loss"] / sums["weight"].clamp(min=1)} if sums else {}
        return [Outcome(Answer(int(clients[0]), mean), {})]

    def _count(self, task: Task, clients: np.ndarray, memory: Tensors) -> list[Outcome]:
        examples = torch.tensor(self._train.sizes(clients)[0], dtype=torch.float64)
        return [Outcome(Answer(int(clients[0]), {"examples": examples}), {})]

    def _sums(self, held: Population | None, task: Task, client: int, memory: Tensors) -> Tensors:
        if held is None or not len(share := held.share(client)):
            return {}
        weights = personal_weights(task.weights, memory, self._problem.layout)
        sums = self._evaluator.metric_sums(weights, held.examples, share, memory)
        return self._spec.screen_metrics(sums) if self._spec.screen_metrics else sums
