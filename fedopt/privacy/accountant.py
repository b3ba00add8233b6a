"""What rounds of the Poisson-sampled Gaussian mechanism cost, by dp-accounting's Renyi accountant."""

from __future__ import annotations

import bisect
import functools
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import dp_accounting
import numpy as np
from dp_accounting.rdp import RdpAccountant, compute_epsilon

# Whole orders have a short formula. Fractional ones need a long series, so a search begins without them.
QUICK_ORDERS = (*range(2, 11), 12, 16, 20, 24, 32, 48, 63, 128, 256, 512, 1024)
REFINEMENTS, BISECTIONS = 6, 16  # each refinement lowers the noise as far as the best of all orders allows
CLOSE_ENOUGH = 0.998
ORDERS = RdpAccountant().orders


class Accountant:
    def __init__(self, sampling_rate: float, noise_multiplier: float, delta: float) -> None:
        self.noise_multiplier, self._delta = noise_multiplier, delta
        self._per_round = divergences(sampling_rate, noise_multiplier)

    def epsilon(self, rounds: int) -> float:
        return epsilon_of(self._per_round * rounds, self._delta)

    def rounds_within(self, epsilon: float, most: int) -> int:
        """How many of `most` rounds the budget pays for."""
        return bisect.bisect_right(range(1, most + 1), epsilon, key=self.epsilon)


@functools.lru_cache(maxsize=1024)
def divergences(sampling_rate: float, noise_multiplier: float) -> np.ndarray:
    """What one release costs at each of `ORDERS`. The costs of releases add up. Do not change the result."""
    return np.asarray(_composed(sampling_rate, noise_multiplier, 1).rdp)


def epsilon_of(cost: np.ndarray, delta: float) -> float:
    return float(compute_epsilon(ORDERS.tolist(), cost.tolist(), delta)[0])


def equivalent_noise(cost: np.ndarray, delta: float) -> float:
    """The noise multiplier of one release without sampling that costs as much, at the order that counts."""
    order = compute_epsilon(ORDERS.tolist(), cost.tolist(), delta)[1]
    return float(np.sqrt(order / (2 * cost[order == ORDERS][0]))) * (1 + 1e-12)


@functools.lru_cache(maxsize=64)
def calibrate(
    sampling_rate: float, rounds: int, epsilon: float, delta: float, besides: float | None = None
) -> float:
    """A noise multiplier that spends just under `epsilon` in `rounds`.

    `besides` is the noise multiplier of one more release, without sampling, that the budget must pay for.
    """
    target = epsilon * (1 - 1e-9)  # room for rounding
    enough = dp_accounting.calibrate_dp_mechanism(
        lambda: RdpAccountant(QUICK_ORDERS),
        lambda noise: _event(sampling_rate, noise, rounds, besides),
        target,
        delta,
    )
    for _ in range(REFINEMENTS):
        cost, order = _composed(sampling_rate, enough, rounds, besides).get_epsilon_and_optimal_order(delta)
        if cost > CLOSE_ENOUGH * target:
            break
        # A series that fails to converge counts as an infinite cost, which would mislead the library's
        # root finder, so this is a plain bisection.
        too_little = enough / 2
        for _ in range(BISECTIONS):
            middle = (too_little + enough) / 2
            if _composed(sampling_rate, middle, rounds, besides, [order]).get_epsilon(delta) <= target:
                enough = middle
            else:
                too_little = middle
    return float(enough)


def _event(rate: float, noise: float, rounds: int, besides: float | None) -> dp_accounting.DpEvent:
    one_round = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    others = [] if besides is None else [dp_accounting.GaussianDpEvent(besides)]
    return dp_accounting.ComposedDpEvent([dp_accounting.SelfComposedDpEvent(one_round, rounds), *others])


def _composed(
    rate: float,
    noise: float,
    rounds: int,
    besides: float | None = None,
    orders: Sequence[float] | None = None,
) -> RdpAccountant:
    with _quietly():
        return RdpAccountant(orders).compose(_event(rate, noise, rounds, besides))


@contextmanager
def _quietly() -> Iterator[None]:
    """dp-accounting warns of each order that it skips, which is safe, and sets up logging to do so."""
    theirs, placeholder = logging.getLogger("absl"), logging.NullHandler()
    was_disabled, theirs.disabled = theirs.disabled, True
    logging.root.addHandler(placeholder)
    try:
        yield
    finally:
        logging.root.removeHandler(placeholder)
        theirs.disabled = was_disabled
