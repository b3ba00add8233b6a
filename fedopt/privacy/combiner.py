"""The mean of clipped updates with noise, paid for from a budget."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np
import torch

from fedopt.aggregators.base import Aggregate, Aggregation
from fedopt.core.errors import InputError, SettingsError
from fedopt.core.messages import Task, Tensors, Updates
from fedopt.engine.combiner import Combiner
from fedopt.engine.strategy import RoundStrategy
from fedopt.privacy.accountant import Accountant, calibrate
from fedopt.privacy.ledger import Ledger
from fedopt.privacy.mechanism import ClippedSum, Release
from fedopt.privacy.randomness import Randomness
from fedopt.privacy.terms import PrivacyTerms


class NoisyMean(Combiner):
    weighting = None  # each update is clipped by itself

    def __init__(self, strategy: RoundStrategy, privacy: PrivacyTerms, randomness: Randomness) -> None:
        super().__init__(strategy.problem, strategy.spec)
        self._privacy, self._randomness = privacy, randomness
        self._cohort, self._rounds = strategy.cohort_size, strategy.spec.rounds
        self._rate = self._cohort / strategy.executor.population
        self._ledger: Ledger | None = None
        self._clip = self.used_clip = self._next_clip = privacy.clip
        if (noise := privacy.noise_multiplier) is None:
            assert privacy.epsilon is not None
            noise = calibrate(self._rate, self._rounds, privacy.epsilon, privacy.delta)
        self.accountant = self._affordable(noise)

    def recall(self, round: int) -> Aggregate | None:
        if self._ledger is None:
            return None
        noise, secret = self.accountant.noise_multiplier, self._privacy.secret
        self._ledger.agree({"noise_multiplier": noise, "sampling_rate": self._rate, "secret": secret})
        release = self._ledger.recall(round)
        return None if release is None else self._published(release)

    def start(self, task: Task, cohort: np.ndarray) -> Aggregation:
        self._round, self._sum = task.round, ClippedSum(task.weights.parameters, self._clip)
        return self

    def add(self, updates: Updates) -> None:
        self._sum.add(updates)

    def finish(self) -> Aggregate:
        noise = self.accountant.noise_multiplier
        release = self._sum.release(self._privacy, noise, self._cohort, self._randomness, self._round)
        if self._ledger is not None and self._privacy.secret:  # a seeded round repeats itself
            self._ledger.record(self._round, release)
        return self._published(release)

    def commit(self) -> None:
        self.used_clip, self._clip = self._clip, self._next_clip

    def use_folder(self, folder: Path) -> None:
        self._ledger = ledger = Ledger(folder)
        if ledger.terms is None:
            return
        if ledger.terms["secret"] != self._privacy.secret:
            was = "secret" if ledger.terms["secret"] else "seeded"
            raise InputError(f"the private run in {folder} had {was} noise, and cannot go on with the other")
        if ledger.released > self._rounds:
            raise SettingsError(f"rounds: the run in {folder} has already released {ledger.released}")
        if ledger.terms["noise_multiplier"] != self.accountant.noise_multiplier:
            self.accountant = self._affordable(ledger.terms["noise_multiplier"])

    def stopped(self) -> None:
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

    def _affordable(self, noise_multiplier: float) -> Accountant:
        accountant = Accountant(self._rate, noise_multiplier, self._privacy.delta)
        budget, rounds = self._privacy.epsilon, self._rounds
        if budget is not None and (cost := accountant.epsilon(rounds)) > budget:
            affordable = accountant.rounds_within(budget, rounds)
            raise SettingsError(
                f"rounds: {rounds} at this run's noise multiplier of {noise_multiplier:.3g} would spend "
                f"epsilon {cost:.3g}. The budget of {budget:g} pays for {affordable}."
            )
        return accountant

    def _published(self, release: Release) -> Aggregate:
        layout, device = self._problem.layout, self._problem.device
        self._next_clip = float(release.next_clip)
        tensors = {
            "delta": release.delta.to(device) * self._damping(),
            "buffers": torch.zeros(layout.sizes[1], dtype=layout.dtype, device=device),
            "counters": torch.zeros(layout.sizes[2], dtype=torch.float64),
        }
        return Aggregate(tensors, [], torch.zeros(0, dtype=torch.int64))

    def _damping(self) -> float:
        """Noise that swamps a network's weights undoes its training. A linear model only grows in scale."""
        limit, slots = self._privacy.noise_limit, self._problem.layout.parameters
        if limit is None or sum(len(slot.shape) > 1 for slot in slots) < 2:
            return 1
        each_round = self.accountant.noise_multiplier * self._clip / self._cohort
        return min(1, limit / (each_round * math.sqrt(self._rounds)))
