"""Answers every kind of task, in a simulation and at a deployed client alike."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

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
    ) -> None:
        """`cohort` is how many clients one thread can expect in a round."""
        self._problem, self._spec, self._test = problem, spec, test
        self.trainer, self._evaluator = Trainer(problem, spec, train, cohort), Evaluator(problem, spec.stack)
        self._handlers: dict[TaskKind, Callable[[Task, np.ndarray, Tensors], list[Outcome]]] = {
            TaskKind.TRAIN: self.trainer.train,
            TaskKind.EVALUATE: self._evaluate,
        }

    def handle(self, task: Task, client: int, memory: Tensors) -> Outcome:
        """`memory` is what came with the client's last update that the server accepted."""
        (outcome,) = self._handlers[task.kind](task, np.array([client]), memory)
        return outcome

    def _evaluate(self, task: Task, clients: np.ndarray, memory: Tensors) -> list[Outcome]:
        client, sums = int(clients[0]), {}
        if self._test is not None and len(share := self._test.share(client)):
            weights = personal_weights(task.weights, memory, self._problem.layout)
            sums = self._evaluator.metric_sums(weights, self._test.examples, share, memory)
            sums = self._spec.screen_metrics(sums) if self._spec.screen_metrics else sums
        return [Outcome(Answer(client, sums), {})]
