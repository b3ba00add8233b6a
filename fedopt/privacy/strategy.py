"""A private round: Poisson sampling, one noisy release whatever happens, and nothing else told."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedopt.core.errors import SettingsError
from fedopt.core.layout import UPLOADED
from fedopt.core.messages import Task
from fedopt.engine.policy import ReportingPolicy, RoundRecord
from fedopt.engine.strategy import RoundStrategy
from fedopt.engine.validator import UpdateValidator
from fedopt.privacy.combiner import NoisyMean
from fedopt.privacy.randomness import randomness_for
from fedopt.privacy.screening import refuse_undeclared
from fedopt.privacy.state import refuse_running_statistics
from fedopt.privacy.terms import PrivacyTerms

log = logging.getLogger(__name__)


def made_private(strategy: RoundStrategy, privacy: PrivacyTerms) -> RoundStrategy:
    if not strategy.executor.simulated:
        privacy = privacy.model_copy(update={"secret": True})
    _check(strategy, privacy)
    population = strategy.executor.population
    randomness = randomness_for(privacy, strategy.problem.seed)

    def sample(task: Task, available: Sequence[int]) -> np.ndarray:
        """Each client is drawn by itself, at the same rate whoever else is there. The absent add nothing."""
        drawn = np.flatnonzero(randomness.tickets(task.round, population) < strategy.cohort_size)
        everyone = isinstance(available, range) and len(available) == population
        return drawn if everyone else drawn[np.isin(drawn, available)]

    combiner = NoisyMean(strategy, privacy, randomness)
    refuse_undeclared(privacy, strategy.problem.description)
    return replace(
        strategy, sample=sample, combiner=combiner, policy=PrivatePolicy(strategy, privacy, combiner)
    )


class PrivatePolicy(ReportingPolicy):
    def __init__(self, strategy: RoundStrategy, privacy: PrivacyTerms, mean: NoisyMean) -> None:
        super().__init__(strategy.spec.settings, strategy.executor)
        self._strategy, self._privacy, self._mean = strategy, privacy, mean
        self.shows_single_clients = privacy.diagnostics
        # A simulation's executor keeps what its clients remember, which comes from their data.
        self.checkpoints_executor = not (privacy.secret and strategy.executor.simulated)
        self._told_of_refusals = False

    def counts(self, round: int, replies: UpdateValidator) -> bool:
        """No quorum applies: whether a secret round is released must not depend on anyone's data."""
        faulty, cohort = len(replies.faults), self._strategy.cohort_size
        if not self._privacy.secret:
            if not replies.accepted and faulty >= cohort:
                raise self._too_few(replies)
            self._log_faults(round, replies)
        # A server sees each refusal anyway. A simulation tells only of a fault that is not one client's.
        elif faulty > (self._executor.simulated and max(1, cohort / 2)) and not self._told_of_refusals:
            self._told_of_refusals = True
            log.warning("some updates are late or unusable. Whose, and how many, stays secret under privacy.")
        return True

    def train_loss(self, replies: UpdateValidator) -> float | None:
        return super().train_loss(replies) if self._privacy.diagnostics and replies.accepted else None

    def disclose(self, record: RoundRecord) -> RoundRecord:
        round = record.row["round"]
        row = record.row | {"epsilon": self._mean.accountant.epsilon(round) if round else 0.0}
        if self._privacy.clip_quantile is not None:
            row["clip"] = self._mean.used_clip
        if not self._privacy.secret:
            return replace(record, row=row)
        # Counts and bytes tell how many took part, and a round's length who, and with how much data.
        public = {"round", "epsilon", "clip", "best_round", "temperature"}
        row = {
            k: v if k in public or k.startswith(("test_", "validation_")) else None for k, v in row.items()
        }
        return RoundRecord(row, {"round": row["round"]})

    def summary(self) -> dict[str, str]:
        privacy, rounds = self._privacy, self._strategy.spec.rounds
        source = "secret" if self._privacy.secret else "from the seed, so not for a model to publish"
        withheld = {} if privacy.diagnostics else {"hidden": "every figure on examples that clients hold"}
        if (
            self._privacy.secret and self._executor.simulated
        ):  # how clients are stacked follows from their sizes
            withheld["path"] = f"hidden; on {self._strategy.problem.device}"
        return {
            "privacy": f"epsilon {self._mean.accountant.epsilon(rounds):.3g} at delta {privacy.delta:g}; "
            f"clip {privacy.clip:g}{', adaptive' if privacy.clip_quantile else ''}; "
            f"noise multiplier {self._mean.accountant.noise_multiplier:.3g}, {source}",
            **withheld,
        }


def _check(strategy: RoundStrategy, privacy: PrivacyTerms) -> None:
    population, name = strategy.executor.population, strategy.spec.algorithm.name
    if privacy.secret and privacy.diagnostics:
        raise SettingsError(
            "privacy.diagnostics: those figures get no noise, so they are for seeded simulations only"
        )
    if privacy.delta * population >= 1:
        raise SettingsError(
            f"privacy.delta: {privacy.delta:g} would allow one of {population:,} clients to be exposed "
            f"outright. Set it well below {1 / population:.3g}."
        )
    if extra := sorted(strategy.spec.fields.keys() - set(UPLOADED)):
        raise SettingsError(f"privacy: it does not cover the '{extra[0]}' that the algorithm {name} uploads")
    if strategy.spec.algorithm.keeps_state:
        raise SettingsError(f"privacy: it assumes that clients remember nothing, and under {name} they do")
    if strategy.problem.layout.personal:
        raise SettingsError(
            "privacy: it assumes that clients remember nothing, and here they keep personal tensors. "
            "To personalise a private model, use `finetune`."
        )
    refuse_running_statistics(strategy.problem)
