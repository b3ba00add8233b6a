"""Splits a cohort into stacks that keep all workers busy for about the same time."""

import heapq
from bisect import bisect_right
from itertools import accumulate, pairwise

SLACKS = [1.05**power for power in range(12)]


def split(work: list[int], workers: int, capacity: int, overhead: float) -> list[slice]:
    """Stacks of neighbours, the slowest first. `work` is each client's, and must not rise.

    A stack takes the sum of its clients' work, and `overhead` times the largest for the calls of its steps.
    """
    before = [0, *accumulate(work)]

    def cost(stack: slice) -> float:
        return before[stack.stop] - before[stack.start] + overhead * work[stack.start]

    def cut_at(edges: list[int]) -> list[slice]:
        return sorted((slice(*ends) for ends in pairwise(edges)), key=cost, reverse=True)

    def filled_to(limit: float) -> list[slice]:
        edges = [0]
        while (start := edges[-1]) < len(work):
            stop = bisect_right(before, before[start] + limit - overhead * work[start]) - 1
            edges.append(min(max(stop, start + 1), start + capacity))
        return cut_at(edges)

    def duration(stacks: list[slice]) -> float:
        free_at = [0.0] * workers
        for stack in stacks:
            heapq.heapreplace(free_at, free_at[0] + cost(stack))
        return max(free_at)

    count = min(len(work), workers * -(-len(work) // (workers * capacity)))
    even = cut_at([-(-place * len(work) // count) for place in range(count + 1)])
    if work[0] == work[-1]:
        return even
    least = (before[-1] + overhead * work[0]) / workers
    return min([even, *(filled_to(slack * least) for slack in SLACKS)], key=duration)
