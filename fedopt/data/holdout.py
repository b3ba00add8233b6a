"""Splits each client's examples into those it trains on and those it tests on."""

from dataclasses import replace

import numpy as np

from fedopt import seeds
from fedopt.data.population import Population, grouped, offsets_of


def split_local_test(
    whole: Population, fraction: float, labels: np.ndarray | None, seed: int
) -> tuple[Population, Population]:
    """Each client's training and test examples, with the same mix of labels. One always stays to train on.

    A client's split depends on its own examples alone, so a site makes the same one as a simulation.
    """
    sizes, owners = np.diff(whole.offsets), whole.owners()
    place = np.arange(len(owners)) - whole.offsets[owners]
    own_seeds = seeds.client_seeds(seed, "local test", 0, whole.first + np.arange(len(whole)))
    lineup = grouped(seeds.scramble(own_seeds[owners], place) >> np.uint64(33))
    if labels is not None:
        lineup = lineup[grouped(labels[whole.order[lineup]])]
    lineup = lineup[grouped(owners[lineup])]
    # Evenly spaced picks from a line-up by class take the same share of every class.
    tested = np.minimum(np.rint(sizes * fraction).astype(np.int64), np.maximum(sizes - 1, 0))
    phase = (own_seeds % np.maximum(sizes, 1).astype(np.uint64)).astype(np.int64)
    held = np.empty(len(owners), bool)
    held[lineup] = (place * tested[owners] + phase[owners]) % sizes[owners] < tested[owners]
    return (
        replace(whole, order=whole.order[~held], offsets=offsets_of(sizes - tested)),
        replace(whole, order=whole.order[held], offsets=offsets_of(tested)),
    )
