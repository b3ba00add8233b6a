"""The contract of a data source."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedopt.data.description import Description
from fedopt.data.examples import Examples
from fedopt.parts import Part


@dataclass(frozen=True)
class Corpus:
    train: Examples
    test: Examples | None
    description: Description
    labels: np.ndarray | None = None  # a class index for each training example, to partition by
    owners: np.ndarray | None = None  # a client index for each, where the data has natural clients
    owner_names: Sequence[str] | None = None


class Source(Part, kind="data", default="digits"):
    def load(self, seed: int) -> Corpus:
        raise NotImplementedError
