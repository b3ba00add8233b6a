"""A client's examples by the unit that is protected."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fedopt.data.population import Population, offsets_of


def units_of(population: Population, client: int, grouped: bool) -> Population:
    """Each of the client's examples, or if `grouped` each person with theirs, as a client of its own."""
    share = population.share(client)
    if not grouped:
        return Population(population.examples, share, np.arange(len(share) + 1))
    assert population.people is not None
    people = population.people[share]
    sizes = np.unique(people, return_counts=True)[1]
    return Population(population.examples, share[np.argsort(people, kind="stable")], offsets_of(sizes))


def by_size(units: Population, chosen: np.ndarray) -> Iterator[np.ndarray]:
    """The `chosen` units' examples as `[units, examples of each]`, once for each size."""
    sizes = units.sizes(chosen)
    for size in np.flatnonzero(np.bincount(sizes)):
        yield units.order[units.starts(chosen[sizes == size])[:, None] + np.arange(size)]
