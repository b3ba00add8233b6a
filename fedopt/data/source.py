"""The contract of a data source."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from pydantic import Field, PositiveInt

from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.data.population import Population
from fedopt.parts import Part


@dataclass(frozen=True)
class Corpus:
    train: Examples
    test: Examples | None
    description: Description
    labels: np.ndarray | None = None  # a class index for each training example, to partition by
    owners: np.ndarray | None = None  # a client index for each, where the data has natural clients
    owner_names: Sequence[str] | None = None
    local_test: Population | None = None  # the natural clients' own test examples

    def select(self, rows: np.ndarray) -> Corpus:
        """With only these training examples."""
        return replace(
            self,
            train=self.train.select(rows),
            labels=None if self.labels is None else self.labels[rows],
            owners=None if self.owners is None else self.owners[rows],
        )


class Source(Part, kind="data", default="digits"):
    validation: float = Field(default=0, ge=0, lt=1)  # the share of training data that the server holds back
    train_examples: PositiveInt | None = None  # use at most so many, drawn at random
    test_examples: PositiveInt | None = None

    def load(self, seed: int) -> Corpus:
        raise NotImplementedError
