"""A summary of a partition, small enough to store with any run."""

from typing import Any

import numpy as np

from fedopt.data.federation import Federation

FORMAT = 1
MOST_CLIENTS, MOST_CLASSES = 200, 100


def holdings(federation: Federation) -> dict[str, Any]:
    """JSON values. `names`, `sizes` and `counts` (clients by classes) cover evenly spaced clients.

    Unless each example has one label, `classes` and the rows of `counts` are empty.
    """
    train = federation.train
    sizes = np.diff(train.offsets)
    shown = np.linspace(0, len(train) - 1, min(len(train), MOST_CLIENTS)).round().astype(int) + train.first
    classes, counts = list(federation.description.classes), np.zeros((len(shown), 0), np.int64)
    if (labels := federation.labels) is None:
        classes = []
    else:
        counts = np.stack([np.bincount(labels[train.share(c)], minlength=len(classes)) for c in shown])
    if len(classes) > MOST_CLASSES:
        common = np.sort(np.argsort(-counts.sum(0), kind="stable")[: MOST_CLASSES - 1])
        classes = [*(classes[index] for index in common), "(others)"]
        counts = np.column_stack([counts[:, common], counts.sum(1) - counts[:, common].sum(1)])
    return {
        "format": FORMAT,
        "clients": len(train),
        "examples": int(sizes.sum()),
        "smallest": int(sizes.min()),
        "median": float(np.median(sizes)),
        "largest": int(sizes.max()),
        "classes": classes,
        "names": [train.name(client) for client in shown.tolist()],
        "sizes": train.sizes(shown).tolist(),
        "counts": counts.tolist(),
    }
