"""Who masks with whom, and how many it takes to act."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

NEIGHBOURS = 64  # a smaller cohort is a complete graph


@dataclass(frozen=True)
class Graph:
    """A cohort's places, numbered from 0, stand in a circle. Each is joined to the nearest on both sides."""

    size: int
    threshold: float  # it takes more than this share of a group
    min_clients: int
    neighbours: int = NEIGHBOURS

    @property
    def complete(self) -> bool:
        return self.size <= self.neighbours + 1

    @property
    def committee(self) -> range:
        """Those who sign the survivors. Two different lists cannot both get a majority of them."""
        return range(min(self.size, self.neighbours + 1))

    @property
    def shares_needed(self) -> int:
        """To rebuild a secret. It takes as many of the committee to confirm the survivors."""
        return math.floor(self.threshold * len(self.committee)) + 1

    @property
    def least_survivors(self) -> int:
        return max(self.min_clients, math.floor(self.threshold * self.size) + 1)

    def holders(self, place: int) -> list[int]:
        """The place itself and its neighbours, who hold the shares of its secrets."""
        if self.complete:
            return list(range(self.size))
        reach = self.neighbours // 2
        return sorted((place + step) % self.size for step in range(-reach, reach + 1))

    def peers(self, place: int) -> list[int]:
        """Those whose signatures it checks."""
        return sorted({*self.holders(place), *self.committee} - {place})

    def objection(self, survivors: Sequence[int]) -> str | None:
        """Why the sum of these places, in rising order, must not be revealed."""
        if len(survivors) < self.least_survivors:
            return f"{len(survivors)} of {self.size} clients are left, and a sum needs {self.least_survivors}"
        steps = (later - earlier for earlier, later in pairwise([*survivors, survivors[0] + self.size]))
        if not self.complete and sum(step > self.neighbours // 2 for step in steps) > 1:
            return "the clients that are left fall into groups, each of which would show its own sum"
        return None
