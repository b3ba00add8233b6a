"""The contract of a partition, and those that ignore labels."""

from typing import Any

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt

from fedopt.core.errors import SettingsError
from fedopt.core.parts import Part
from fedopt.data.population import Population, offsets_of
from fedopt.data.source import DataSplits


class Partition(Part, kind="partition", default="auto"):
    local_test: float = Field(default=0, ge=0, lt=1)  # the share that each client keeps for testing

    @property
    def keeps_clients(self) -> bool:
        """Whether data that has clients of its own stays with them."""
        return False

    def suited_to(self, corpus: DataSplits) -> "Partition":
        """The partition that this one amounts to for such data."""
        return self

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        raise NotImplementedError


class Dealt(Partition):
    """A partition that pools the examples and deals them to a chosen number of clients."""

    clients: PositiveInt = 10

    def require(self, corpus: DataSplits, each: int = 1, setting: str = "clients") -> int:
        """How many examples there are, if that is enough for `each` a client."""
        count = len(corpus.train)
        if count < self.clients * each:
            key = setting if count >= self.clients else "clients"
            raise SettingsError(
                f"partition.{key}: {self.clients:,} clients with at least {each:,} each need "
                f"{self.clients * each:,} training examples, and the data has {count:,}"
            )
        return count


class IID(Dealt, name="iid"):
    """Equal random shares."""

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        count = self.require(corpus)
        return Population(corpus.train, rng.permutation(count), even_edges(count, self.clients))


class Quantity(Dealt, name="quantity"):
    """Random shares whose sizes follow a Dirichlet distribution: the smaller alpha, the less equal."""

    alpha: PositiveFloat = 0.5
    min_size: PositiveInt = 1

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        count = self.require(corpus, self.min_size, "min_size")
        extra = dirichlet_counts(count - self.clients * self.min_size, self.clients, self.alpha, rng)
        return Population(corpus.train, rng.permutation(count), offsets_of(extra + self.min_size))


class Natural(Partition, name="natural"):
    """The data's own clients: sites, writers or speakers."""

    @property
    def keeps_clients(self) -> bool:
        return True

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        if corpus.owners is None or corpus.owner_names is None:
            raise SettingsError(
                "partition: this data has no clients of its own. Choose another, such as iid."
            )
        return Population.by_owner(corpus.train, corpus.owners, len(corpus.owner_names), corpus.owner_names)


class Auto(Partition, name="auto"):
    """The data's own clients if it has any, and otherwise iid."""

    clients: PositiveInt | None = None  # for iid

    @property
    def keeps_clients(self) -> bool:
        return self.clients is None

    def suited_to(self, corpus: DataSplits) -> Partition:
        if corpus.owners is None:
            return self._iid()
        if self.clients is not None:
            raise SettingsError(
                f"partition.clients: this data has {len(corpus.owner_names or ()):,} clients of its own. "
                "To pool their examples and deal them anew, name a partition too, as in partition=iid."
            )
        return Natural(local_test=self.local_test)

    def split(self, corpus: DataSplits, rng: np.random.Generator) -> Population:
        return self.suited_to(corpus).split(corpus, rng)

    def resuming(self, stored: Any) -> Any:
        return self._iid() if stored and stored["name"] == IID.name else self

    def _iid(self) -> IID:
        return IID.model_validate({key: value for key, value in self if value})


def even_edges(count: int, pieces: int) -> np.ndarray:
    return np.arange(pieces + 1) * count // pieces


def dirichlet_counts(total: int, pieces: int, alpha: float, rng: np.random.Generator) -> np.ndarray:
    """Whole numbers that sum to `total`, each within one of its drawn share."""
    shares = np.cumsum(rng.dirichlet(np.full(pieces, alpha)))
    edges = np.minimum(shares * (total / shares[-1]) + rng.random(), total).astype(np.int64)
    edges[-1] = total
    return np.diff(edges, prepend=0)
