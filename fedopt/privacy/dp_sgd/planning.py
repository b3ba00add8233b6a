"""The server's choice of one sampling rate and one noise for all sites."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedopt.core.errors import SettingsError
from fedopt.core.parts import Settings
from fedopt.engine.strategy import RoundStrategy
from fedopt.privacy.accountant import calibrate, epsilon_of, equivalent_noise
from fedopt.privacy.dp_sgd.costs import Releases
from fedopt.privacy.dp_sgd.plan import MOST_STEPS, Plan
from fedopt.privacy.dp_sgd.sections import Sections
from fedopt.privacy.terms import PrivacyTerms

COUNT_SHARE = 0.02  # of the budget, in Renyi divergence; it raises the gradients' noise by 1%
COUNT_NOISE = 20  # without a budget, for a noise multiplier of 1 or more


class Plans(Settings):
    training: Plan
    test: Plan
    examples: float  # at a typical site, with noise unless it is public


@dataclass(frozen=True)
class Planner:
    privacy: PrivacyTerms
    sections: Sections
    strategy: RoundStrategy
    shares: int  # how many sites' noise makes up one draw

    def count(self) -> Plan:
        privacy = self.privacy
        if privacy.epsilon is None:
            return Plan(noise=COUNT_NOISE * min(1, privacy.noise_multiplier or 1))
        return Plan(noise=calibrate(1, 1, privacy.epsilon, privacy.delta) / math.sqrt(COUNT_SHARE))

    def plans(self, examples: float, counts: int) -> Plans:
        """From a typical site's `examples`, which the sites have been asked for `counts` times."""
        privacy, client, rounds = self.privacy, self.sections.client, self.busiest()
        full = client.batch_size == "full" or not self.strategy.spec.algorithm.takes_steps
        rate = 1 if full else min(1, int(client.batch_size) / examples)
        steps = client.steps or max(1, round((client.epochs or 1) / rate))
        if steps > MOST_STEPS:
            raise SettingsError(
                f"client.epochs: that is {steps:,} steps a round, and the limit is {MOST_STEPS:,}"
            )
        if (noise := privacy.noise_multiplier) is None:
            assert privacy.epsilon is not None
            counted = self.count().noise / math.sqrt(counts) if counts else None
            noise = calibrate(rate, rounds * steps, privacy.epsilon, privacy.delta, counted)
        scale = self._damping(noise / (rate * examples), steps) / (rate * examples)
        training = Plan(noise=noise, rate=rate, steps=steps, scale=scale)
        test = Plan(noise=equivalent_noise(self.releases(training, counts, rounds).cost(), privacy.delta))
        return Plans(training=training, test=test, examples=examples)

    def releases(self, training: Plan, counts: int, rounds: int) -> Releases:
        return Releases().plus("training", self.count(), counts).plus("training", training, rounds)

    def require_affordable(self, training: Plan, counts: int) -> None:
        privacy = self.privacy
        cost = epsilon_of(self.releases(training, counts, self.busiest()).cost(), privacy.delta)
        if privacy.epsilon is not None and cost > privacy.epsilon:
            raise SettingsError(
                f"rounds: {self.strategy.spec.rounds} at this run's noise multiplier of {training.noise:.3g} "
                f"would spend epsilon {cost:.3g}, and the budget is {privacy.epsilon:g}"
            )

    def busiest(self) -> int:
        """The most rounds that the sampler gives any one site, if all are there throughout."""
        strategy, rounds = self.strategy, self.strategy.spec.rounds
        if strategy.cohort_size >= strategy.population:
            return rounds
        sampler, taken = strategy.spec.settings.sampler, Counter[int]()
        everyone: Any = np.setdiff1d(np.arange(strategy.executor.population), strategy.unseen)
        for round in range(1, rounds + 1):
            taken.update(
                sampler.cohort(round, everyone, strategy.cohort_size, strategy.problem.seed).tolist()
            )
        return max(taken.values())

    def _damping(self, noise: float, steps: int) -> float:
        """Noise that swamps the weights undoes their training. `noise` is in a site's mean gradient."""
        if (limit := self.privacy.noise_limit) is None:
            return 1
        strategy = self.strategy
        lr = self.sections.client.optimizer.lr if strategy.spec.algorithm.takes_steps else 1
        draws = steps * strategy.spec.rounds / (strategy.cohort_size * self.shares)
        return min(1, limit / max(lr * self.privacy.clip * noise * math.sqrt(draws), 1e-300))
