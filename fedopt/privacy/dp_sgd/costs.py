"""What a site has released in one study, and what that costs."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from fedopt.core.parts import Settings
from fedopt.privacy.accountant import ORDERS, divergences
from fedopt.privacy.dp_sgd.plan import Plan

Split = Literal["training", "test"]


class Release(Settings):
    split: Split  # whose examples
    rate: PositiveFloat
    noise: PositiveFloat
    times: PositiveInt


class Releases(Settings):
    releases: tuple[Release, ...] = ()

    def plus(self, split: Split, plan: Plan, times: int = 1) -> Releases:
        counts = {(own.split, own.rate, own.noise): own.times for own in self.releases}
        key = (split, plan.rate, plan.noise)
        counts[key] = counts.get(key, 0) + times * plan.steps
        own = (
            Release(split=s, rate=rate, noise=noise, times=n) for (s, rate, noise), n in counts.items() if n
        )
        return Releases(releases=tuple(own))

    def cost(self) -> np.ndarray:
        """At each Renyi order. A unit either trains or is tested, so it bears the larger of the two costs."""
        totals = {"training": np.zeros(len(ORDERS)), "test": np.zeros(len(ORDERS))}
        for own in self.releases:
            totals[own.split] += own.times * divergences(own.rate, own.noise)
        return np.asarray(np.maximum(*totals.values()))
