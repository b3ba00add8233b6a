"""Who takes part in a round."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import index

import numpy as np

from fedopt.core import seeds
from fedopt.core.errors import RunError
from fedopt.core.parts import Part


@dataclass(frozen=True)
class SamplingContext:
    round: int  # from 1
    available: Sequence[int]  # the numbers of the clients that can take part, in rising order
    count: int  # `server.clients_per_round`; fewer may be available
    rng: np.random.Generator  # follows from the seed and the round


class Sampler(Part, kind="sampler", default="uniform"):
    """Chooses each round's cohort."""

    def sample(self, context: SamplingContext) -> Sequence[int]:
        """The numbers of the chosen clients, each once, in any order.

        Args:
            context: the round, who is available, how many are wanted, and a generator to draw from.
        """
        raise NotImplementedError

    def cohort(self, round: int, available: Sequence[int], count: int, seed: int) -> np.ndarray:
        """The result of `sample`, checked and in rising order."""
        context = SamplingContext(round, available, count, seeds.generator(seed, "cohort", round))
        chosen = sorted(map(index, self.sample(context)))
        if len(set(chosen)) < len(chosen):
            raise RunError(f"the sampler '{self.name}' chose a client twice")
        present = available if isinstance(available, range) else set(available)
        if absent := [client for client in chosen if client not in present]:
            raise RunError(f"the sampler '{self.name}' chose client {absent[0]}, which is not available")
        return np.array(chosen, dtype=np.int64)


class Uniform(Sampler, name="uniform"):
    """Each available client with the same chance, without replacement."""

    def sample(self, context: SamplingContext) -> Sequence[int]:
        available = context.available
        if len(available) <= context.count:
            return available
        places = context.rng.choice(len(available), context.count, replace=False)
        return [available[place] for place in places.tolist()]
