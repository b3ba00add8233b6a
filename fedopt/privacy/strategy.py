"""A private round: Poisson sampling, one noisy release whatever happens, and nothing else told."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection
from pathlib import Path

import numpy as np
import torch

from fedopt.aggregators.base import Aggregate
from fedopt.backends.problem import Problem
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.messages import Task, Tensors
from fedopt.engine.strategy import Collected, Conduct, Record
from fedopt.engine.validator import UpdateValidator
from fedopt.executors.base import Executor
from fedopt.privacy.accountant import Accountant, calibrate
from fedopt.privacy.buffers import refuse_running_statistics
from fedopt.privacy.ledger import Ledger
from fedopt.privacy.mechanism import ClippedSum, Release
from fedopt.privacy.randomness import Randomness, Secret, Seeded
from fedopt.privacy.screening import refuse_undeclared
from fedopt.privacy.settings import Privacy

log = logging.getLogger(__name__)


class PrivateConduct(Conduct):
    def __init__(self, problem: Problem, executor: Executor, cohort_size: int, privacy: Privacy) -> None:
        super().__init__(problem, executor, cohort_size)
        self._privacy, self._population = privacy, executor.population
        self._rate = cohort_size / self._population
        self.secret = privacy.secret or not executor.simulated
        self.tests_locally = privacy.diagnostics
        # A simulation's executor keeps what its clients remember, which comes from their data.
        self.checkpoints_executor = not (self.secret and executor.simulated)
        self._check()
        self._randomness: Randomness = Secret() if self.secret else Seeded(problem.config.seed)
        self._ledger: Ledger | None = None
        self._clip = self._used_clip = self._next_clip = privacy.clip
        self._told_of_refusals = False
        if (noise := privacy.noise_multiplier) is None:
            assert privacy.epsilon is not None
            noise = calibrate(self._rate, problem.config.rounds, privacy.epsilon, privacy.delta)
        self.accountant = self._affordable(noise)
        refuse_undeclared(privacy, problem.description)

    def collect(self, task: Task) -> Collected:
        ledger, noise = self._ledger, self.accountant.noise_multiplier
        if ledger is not None:
            ledger.agree({"noise_multiplier": noise, "sampling_rate": self._rate, "secret": self.secret})
            if (release := ledger.recall(task.round)) is not None:
                return Collected(self._published(release), None, [], {})
        clipped = ClippedSum(task.weights.parameters, self._clip)
        validator = self._train(task, self._sample(task.round), clipped.add)
        self._report(task.round, validator)
        release = clipped.release(self._privacy, noise, self.cohort_size, self._randomness, task.round)
        if ledger is not None and self.secret:  # a seeded round repeats itself
            ledger.record(task.round, release)
        shown = (
            {"train_loss": self._loss(validator)} if self._privacy.diagnostics and validator.accepted else {}
        )
        return Collected(self._published(release), None, sorted(validator.accepted), validator.refused, shown)

    def commit(self, round: int, accepted: Collection[int]) -> None:
        super().commit(round, accepted)
        self._used_clip, self._clip = self._clip, self._next_clip

    def disclose(self, record: Record) -> Record:
        row = record.row | {"epsilon": self.accountant.epsilon(record.row["round"])}
        if self._privacy.clip_quantile is not None:
            row["clip"] = self._used_clip
        if not self.secret:
            return Record(row, record.clients)
        # Counts and bytes tell how many took part, and a round's length who, and with how much data.
        public = {"round", "epsilon", "clip"}
        row = {
            k: v if k in public or k.startswith(("test_", "validation_")) else None for k, v in row.items()
        }
        return Record(row, {"round": row["round"]})

    def summary(self) -> dict[str, str]:
        privacy, rounds = self._privacy, self.problem.config.rounds
        source = "secret" if self.secret else "from the seed, so not for a model to publish"
        withheld = {} if privacy.diagnostics else {"hidden": "every figure on examples that clients hold"}
        if self.secret and self.executor.simulated:  # how clients are stacked follows from their sizes
            withheld["path"] = f"hidden; on {self.problem.device}"
        return {
            **super().summary(),
            "privacy": f"epsilon {self.accountant.epsilon(rounds):.3g} at delta {privacy.delta:g}; "
            f"clip {privacy.clip:g}{', adaptive' if privacy.clip_quantile else ''}; "
            f"noise multiplier {self.accountant.noise_multiplier:.3g}, {source}",
            **withheld,
        }

    def attach(self, folder: Path) -> None:
        self._ledger = ledger = Ledger(folder)
        if ledger.terms is None:
            return
        if ledger.terms["secret"] != self.secret:
            was = "secret" if ledger.terms["secret"] else "seeded"
            raise InputError(f"the private run in {folder} had {was} noise, and cannot go on with the other")
        if ledger.released > self.problem.config.rounds:
            raise SettingsError(f"rounds: the run in {folder} has already released {ledger.released}")
        if ledger.terms["noise_multiplier"] != self.accountant.noise_multiplier:
            self.accountant = self._affordable(ledger.terms["noise_multiplier"])

    def saved(self) -> None:
        if self._ledger is not None:
            self._ledger.close()

    def state(self) -> Tensors:
        return {"clip": torch.tensor(self._clip, dtype=torch.float64)}

    def restore(self, state: Tensors) -> None:
        if self._ledger is None:
            raise InputError(
                "a private run resumes only from its folder, whose ledger says what it has spent"
            )
        self._clip = float(state["clip"])

    def _check(self) -> None:
        problem, privacy, population = self.problem, self._privacy, self._population
        if self.secret and privacy.diagnostics:
            raise SettingsError(
                "privacy.diagnostics: those figures get no noise, so they are for seeded simulations only"
            )
        if privacy.delta * population >= 1:
            raise SettingsError(
                f"privacy.delta: {privacy.delta:g} would allow one of {population:,} clients to be exposed "
                f"outright. Set it well below {1 / population:.3g}."
            )
        algorithm = problem.config.algorithm
        if extra := sorted(algorithm.fields(problem.layout).keys() - {"delta", "buffers", "counters"}):
            raise SettingsError(
                f"algorithm: privacy does not cover the '{extra[0]}' that {algorithm.name} uploads"
            )
        refuse_running_statistics(problem)

    def _affordable(self, noise_multiplier: float) -> Accountant:
        accountant = Accountant(self._rate, noise_multiplier, self._privacy.delta)
        budget, rounds = self._privacy.epsilon, self.problem.config.rounds
        if budget is not None and (cost := accountant.epsilon(rounds)) > budget:
            affordable = accountant.rounds_within(budget, rounds)
            raise SettingsError(
                f"rounds: {rounds} at this run's noise multiplier of {noise_multiplier:.3g} would spend "
                f"epsilon {cost:.3g}. The budget of {budget:g} pays for {affordable}."
            )
        return accountant

    def _sample(self, round: int) -> np.ndarray:
        """Each client is drawn by itself, at the same rate whoever else is there. The absent add nothing."""
        available = self.executor.available(round)
        drawn = np.flatnonzero(self._randomness.tickets(round, self._population) < self.cohort_size)
        return np.array([client for client in drawn.tolist() if client in available], dtype=np.int64)

    def _report(self, round: int, validator: UpdateValidator) -> None:
        """No quorum applies: whether a secret round is released must not depend on anyone's data."""
        faulty = len(validator.faults)
        if not self.secret:
            if not validator.accepted and faulty >= self.cohort_size:
                raise self._too_few(validator)
            self._log_faults(round, validator)
        # A server sees each refusal anyway. A simulation tells only of a fault that is not one client's.
        elif (
            faulty > (self.executor.simulated and max(1, self.cohort_size / 2)) and not self._told_of_refusals
        ):
            self._told_of_refusals = True
            log.warning("some updates are late or unusable. Whose, and how many, stays secret under privacy.")

    def _published(self, release: Release) -> Aggregate:
        layout, device = self.problem.layout, self.problem.device
        self._next_clip = float(release.next_clip)
        tensors = {
            "delta": release.delta.to(device) * self._damping(),
            "buffers": torch.zeros(layout.sizes[1], dtype=layout.dtype, device=device),
            "counters": torch.zeros(layout.sizes[2], dtype=torch.float64),
        }
        return Aggregate(tensors, [], torch.zeros(0, dtype=torch.int64))

    def _damping(self) -> float:
        """Noise that swamps a network's weights undoes its training. A linear model only grows in scale."""
        limit, slots = self._privacy.noise_limit, self.problem.layout.parameters
        if limit is None or sum(len(slot.shape) > 1 for slot in slots) < 2:
            return 1
        each_round = self.accountant.noise_multiplier * self._clip / self.cohort_size
        return min(1, limit / (each_round * math.sqrt(self.problem.config.rounds)))
