"""Grid search that grows until its best point is surrounded by worse ones."""

import math

# A client rate and a server rate trade against each other, so the two diagonal neighbours are on that ridge.
NEIGHBOURS = {1: [(-1,), (1,)], 2: [(-1, 0), (1, 0), (0, -1), (0, 1), (-1, 1), (1, -1)]}


def tune(task, method):
    """The validation scores of the rates that were tried, on the grid ... 0.1, 0.3, 1, 3 ..."""
    best, scores = tuple(round(2 * math.log10(rate)) for rate in task.baselines[method]), {}
    while True:
        around = [tuple(map(sum, zip(best, move, strict=True))) for move in NEIGHBOURS[len(best)]]
        untried = [point for point in (best, *around) if point not in scores]
        if not untried:
            return {_rates(point): score for point, score in scores.items()}
        scores |= {point: task.validate(method, _rates(point)) for point in untried}
        best = max(scores, key=scores.get)


def _rates(point):
    return tuple(float(f"{3 if step % 2 else 1}e{step // 2}") for step in point)
