"""Decides which examples are held out from training."""

import math
from dataclasses import replace

import numpy as np

from fedopt.core import seeds
from fedopt.data.keys import identifies_people
from fedopt.data.population import Population, offsets_of, stable_argsort
from fedopt.data.source import Source

MOVED_ROWS = (
    "That run held out examples by their position, so some that it trained on would now be tested on. "
    "Bring back the data as it was, or warm start a new run with data.seed=0 and test data that is new."
)


def held_out(
    keys: np.ndarray, fraction: float, source: Source, seed: int, purpose: str, pooled: bool = True
) -> np.ndarray:
    """A mask of the examples to hold out. Each key's hash decides, whatever other examples there are.

    With few keys the threshold is moved, so that at least one key trains and, in a new run, at least half of
    `fraction` is held out. It is not moved for people unless the examples are `pooled`: another site may have
    the same person, and must put them on the same side.
    """
    salt = np.array([seeds.derive(source.seed_or(seed), purpose)], np.uint64)
    draws = (seeds.scramble(salt, keys) >> np.uint64(11)) / 2**53
    distinct = np.unique(draws)
    if len(keys) and (pooled or not identifies_people(keys)):
        if source.seed is None:  # a warm start sets it, and must not hold out more than its earlier run
            fraction = max(fraction, distinct[(math.floor(len(distinct) * fraction) + 1) // 2])
        fraction = min(fraction, distinct[-1])
    return np.asarray(draws < fraction)


def split_clients(
    whole: Population, fraction: float, source: Source, seed: int, keys: np.ndarray, purpose: str
) -> tuple[Population, Population]:
    """Each client's training and test examples, by their keys."""
    shares = np.split(keys[whole.order], whole.offsets[1:-1])
    held = [held_out(own, fraction, source, seed, purpose, pooled=False) for own in shares]
    return split_by_mask(whole, np.concatenate(held))


def split_local_test(
    whole: Population, fraction: float, labels: np.ndarray | None, seed: int
) -> tuple[Population, Population]:
    """The same by position, for examples without keys, with the same mix of labels on both sides.

    A client's split depends on its own examples alone, so a site makes the same one as a simulation.
    """
    sizes, owners = np.diff(whole.offsets), whole.owners()
    position = np.arange(len(owners)) - whole.offsets[owners]
    own_seeds = seeds.client_seeds(seed, "local test", 0, whole.first + np.arange(len(whole)))
    ranked = stable_argsort(seeds.scramble(own_seeds[owners], position) >> np.uint64(33))
    if labels is not None:
        ranked = ranked[stable_argsort(labels[whole.order[ranked]])]
    ranked = ranked[stable_argsort(owners[ranked])]
    # Evenly spaced picks from examples sorted by class take the same fraction of every class.
    tested = np.minimum(np.rint(sizes * fraction).astype(np.int64), np.maximum(sizes - 1, 0))
    phase = (own_seeds % np.maximum(sizes, 1).astype(np.uint64)).astype(np.int64)
    held = np.empty(len(owners), bool)
    held[ranked] = (position * tested[owners] + phase[owners]) % sizes[owners] < tested[owners]
    return split_by_mask(whole, held)


def split_by_mask(whole: Population, held: np.ndarray) -> tuple[Population, Population]:
    """Each client's training and test examples. `held` is a mask over `whole.order`."""
    tested = offsets_of(held)[whole.offsets]
    return (
        replace(whole, order=whole.order[~held], offsets=whole.offsets - tested),
        replace(whole, order=whole.order[held], offsets=tested),
    )
