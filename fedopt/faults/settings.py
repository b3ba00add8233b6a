"""The `faults` section: simulated clients that drop out, lag, mislabel or lie."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator
from torch import Tensor

from fedopt.core import seeds
from fedopt.core.errors import SettingsError
from fedopt.core.messages import Tensors
from fedopt.core.parts import Settings
from fedopt.data.examples import Examples, Sample, Wrapped
from fedopt.data.population import Population
from fedopt.losses.outputs import IGNORED

if TYPE_CHECKING:
    from fedopt.backends.problem import Problem
    from fedopt.config.schema import Config

Share = Annotated[float, Field(ge=0, le=1)]


class Group(Settings):
    """Some of the clients, the same ones in every round. A bare number is the `share`."""

    share: Share = 0

    @model_validator(mode="before")
    @classmethod
    def _from_share(cls, given: Any) -> Any:
        return {"share": given} if isinstance(given, int | float) else given


class Stragglers(Group):
    work: float = Field(default=0.25, gt=0, le=1)  # the part of its steps that one takes, rounded up


class NoisyLabels(Group):
    rate: Share = 0.5  # the chance that a label is replaced by another class


class SignFlip(Group):
    scale: PositiveFloat = 1  # they send -scale times their update


class Scaled(Group):
    scale: PositiveFloat = 10


class Faults(Settings):
    dropout: float = Field(default=0, ge=0, lt=1)  # the chance that a sampled client misses its round
    stragglers: Stragglers = Field(default={}, validate_default=True)
    noisy_labels: NoisyLabels = Field(default={}, validate_default=True)
    flipped_labels: Group = Field(default={}, validate_default=True)  # class c becomes classes - 1 - c
    sign_flip: SignFlip = Field(default={}, validate_default=True)
    scaled: Scaled = Field(default={}, validate_default=True)

    def check(self, config: Config) -> None:
        if self.stragglers.share and config.algorithm.name == "fedsgd":
            raise SettingsError("faults.stragglers: they take fewer local steps, and fedsgd takes none")

    @property
    def summary(self) -> str:
        shares = {name: group.share if isinstance(group, Group) else group for name, group in self}
        return ", ".join(f"{name} {share:.0%}" for name, share in shares.items() if share) or "none"

    @property
    def spoils_updates(self) -> bool:
        return bool(self.sign_flip.share or self.scaled.share)

    def members(self, group: str, seed: int, population: int) -> np.ndarray:
        """Whether each client is in a group. Raising its share only adds members."""
        count = int(getattr(self, group).share * population + 0.5)
        return seeds.generator(seed, f"faults {group}").permutation(population) < count

    def drops(self, seed: int, round: int, clients: np.ndarray) -> np.ndarray:
        """Whether each of `clients` misses this round."""
        return np.asarray(seeds.client_seeds(seed, "dropout", round, clients) / 2.0**64 < self.dropout)


class FaultyClients:
    """Applies the faults to a whole simulated population."""

    def __init__(self, faults: Faults, problem: Problem, population: Population) -> None:
        self._faults, self._problem = faults, problem
        self._members = {
            name: faults.members(name, problem.config.seed, len(population))
            for name, group in faults
            if isinstance(group, Group)
        }
        self._factors = np.where(self._members["sign_flip"], -faults.sign_flip.scale, 1.0)
        self._factors *= np.where(self._members["scaled"], faults.scaled.scale, 1.0)
        self.population = self._mislabelled(population)

    def straggles(self, clients: np.ndarray) -> np.ndarray:
        return np.asarray(self._members["stragglers"][clients])

    def steps(self, clients: np.ndarray, steps: np.ndarray) -> np.ndarray:
        fewer = np.ceil(np.round(steps * self._faults.stragglers.work, 9)).astype(steps.dtype).clip(min=1)
        return np.where(self.straggles(clients), fewer, steps)

    def spoil(self, clients: np.ndarray, tensors: Tensors) -> None:
        """Scale the changes of parameters and float buffers, in place."""
        for row in np.flatnonzero(self._factors[clients] != 1).tolist():
            for name in ("delta", "buffers"):
                tensors[name][row].mul_(self._factors[clients[row]])

    def _mislabelled(self, population: Population) -> Population:
        faults, classes = self._faults, len(self._problem.description.classes)
        if not (faults.noisy_labels.share or faults.flipped_labels.share):
            return population
        targets = population.examples.take(torch.zeros(1, dtype=torch.int64)).targets
        if (
            classes < 2
            or not isinstance(targets, Tensor)
            or (targets.is_floating_point() and targets.numel() > 1)
        ):
            key = "noisy_labels" if faults.noisy_labels.share else "flipped_labels"
            raise SettingsError(f"faults.{key}: it needs class labels, and this data has none")
        owners, count = population.owners(), len(population.examples)
        rng = seeds.generator(self._problem.config.seed, "label noise")
        wrong = self._members["noisy_labels"][owners] & (rng.random(len(owners)) < faults.noisy_labels.rate)
        flipped = self._members["flipped_labels"][owners]
        changes = np.zeros((count, 2), np.int64)
        changes[population.order, 0] = np.where(flipped, -1, 1)
        changes[population.order, 1] = wrong * rng.integers(1, classes, len(owners)) - flipped
        table = torch.from_numpy(changes).to(targets.device)
        return replace(population, examples=_Mislabelled(population.examples, table, classes))


class _Mislabelled(Wrapped):
    """Example i has the label (sign x label + shift) mod classes, with sign and shift from `changes[i]`."""

    def __init__(self, source: Examples, changes: Tensor, classes: int) -> None:
        super().__init__(source)
        self._changes, self._classes = changes, classes

    def take(self, index: Tensor, seed: int | None = None) -> Sample:
        sample = self._source.take(index, seed)
        labels = sample.targets
        changes = self._changes[index.to(self._changes.device)].T
        sign, shift = changes.reshape(2, -1, *[1] * (labels.ndim - 1))
        wrong = (sign * labels + shift).remainder_(self._classes).to(labels.dtype)
        return sample._replace(targets=torch.where(labels == IGNORED, labels, wrong))
