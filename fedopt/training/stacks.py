"""Splits a cohort into stacks that waste little, and keep all workers busy for about the same time."""

import heapq
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from operator import mul, neg

SLACKS = [1.05**power for power in range(12)]  # of a worker's load over the mean; each is tried
ALIKE = 1.3  # clients whose work is within this factor are not worth stacks of their own
STEPS_PER_STACK = 5  # what loading a stack and handing in its update cost
# A client's weight may be kept as a low-rank term over its examples (see operations/dense.py). This is the
# extra time for each such example, in examples: while it is kept so, and once the stack has made it dense.
DEFERRED_SHARE, DENSE_SHARE = 0.4, 0.7


@dataclass(frozen=True)
class Costs:
    """What a stack takes beside its clients' own examples."""

    step: float = 0  # a step's calls, whatever the stack's size, in the time of so many examples
    padded: bool = False  # every batch takes as long as the widest
    deferred: int = 0  # the examples up to which a client needs no dense weights of its own
    most_beyond: int | None = None  # how many clients with more examples stay within the cache


def split(steps: list[int], widths: list[int], workers: int, capacity: int, costs: Costs) -> list[slice]:
    """Stacks of neighbours, the slowest first. Neither the clients' steps nor their batch widths may rise."""
    if (steps[0], widths[0]) == (steps[-1], widths[-1]):
        even = _even_edges(len(steps), workers, capacity)
        return sorted(map(slice, even, even[1:]), key=lambda stack: stack.start - stack.stop)
    work = list(map(mul, steps, widths))
    before = [0, *accumulate(steps if costs.padded else work)]

    def cost(start: int, stop: int) -> float:
        first = work[start]
        examples = (before[stop] - before[start]) * (widths[start] if costs.padded else 1)
        row = DEFERRED_SHARE * first if first <= costs.deferred else DENSE_SHARE * costs.deferred
        return examples + row * (stop - start) + costs.step * (steps[start] + STEPS_PER_STACK)

    def most(start: int) -> int:
        return capacity if work[start] <= costs.deferred else min(capacity, costs.most_beyond or capacity)

    def filled_to(limit: float) -> list[int]:
        """Each worker in turn takes the clients that follow, up to `limit`, in a stack for each group."""
        edges, left = [0], limit
        for end in groups[1:]:
            while (start := edges[-1]) < end:
                stop = min(end, start + most(start))
                if (whole := cost(start, stop)) <= left:
                    edges.append(stop)
                    left -= whole
                    continue
                fitting = bisect_right(range(start + 1, stop), left, key=partial(cost, start))
                if fitting or left == limit:
                    edges.append(start + max(1, fitting))
                left = limit
        return edges

    def duration(edges: list[int]) -> float:
        free_at = [0.0] * workers
        for own in sorted(map(cost, edges, edges[1:]), reverse=True):
            heapq.heapreplace(free_at, free_at[0] + own)
        return max(free_at)

    groups = _cheapest_edges(work, cost)
    least = sum(map(cost, groups, groups[1:])) / workers
    plans = [_even_edges(len(work), workers, most(0)), *(filled_to(slack * least) for slack in SLACKS)]
    stacks = pairwise(min(plans, key=duration))
    return [slice(*ends) for ends in sorted(stacks, key=lambda ends: cost(*ends), reverse=True)]


def _even_edges(count: int, workers: int, capacity: int) -> list[int]:
    stacks = min(count, workers * -(-count // (workers * capacity)))
    return [-(-place * count // stacks) for place in range(stacks + 1)]


def _cheapest_edges(work: list[int], cost: Callable[[int, int], float]) -> list[int]:
    """Groups of similar clients: the best split for one worker, if stacks could be of any size."""
    best = [(0.0, [0])]  # the cheapest way to each place that is worth a cut
    while (last := best[-1][1][-1]) < len(work):
        stop = bisect_right(work, -work[last] / ALIKE, last + 1, key=neg)
        total, edges = min((so_far + cost(edges[-1], stop), edges) for so_far, edges in best)
        best.append((total, [*edges, stop]))
    return best[-1][1]
