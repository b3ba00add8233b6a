"""The contract of a partition."""

import numpy as np
from pydantic import PositiveInt

from fedopt.data.population import Population
from fedopt.data.source import Corpus
from fedopt.parts import Part


class Partition(Part, kind="partition", default="iid"):
    def split(self, corpus: Corpus, rng: np.random.Generator) -> Population:
        raise NotImplementedError


class IID(Partition, name="iid"):
    """Equal random shares."""

    clients: PositiveInt = 10

    def split(self, corpus: Corpus, rng: np.random.Generator) -> Population:
        count = len(corpus.train)
        return Population(
            corpus.train, rng.permutation(count), np.arange(self.clients + 1) * count // self.clients
        )


class Natural(Partition, name="natural"):
    """The data's own clients: sites, writers or speakers."""

    def split(self, corpus: Corpus, rng: np.random.Generator) -> Population:
        assert corpus.owners is not None and corpus.owner_names is not None
        offsets = np.cumsum([0, *np.bincount(corpus.owners, minlength=len(corpus.owner_names))])
        return Population(corpus.train, np.argsort(corpus.owners, kind="stable"), offsets, corpus.owner_names)
