"""PFLlib's two partitions among 20 clients, with its draws: NumPy's older generator, seeded with 1."""

import numpy as np

import fedopt

CLIENTS, CLASSES = 20, 10


class Pathological(fedopt.Partition, name="pfllib-pathological"):
    """Clients 0 to 3 share classes 0 and 1, the next four 2 and 3, and so on, in unequal parts."""

    def split(self, count, labels, rng):
        draws, owners = np.random.RandomState(1), np.empty(count, int)
        for label in range(CLASSES):
            total = (labels == label).sum()
            sizes = draws.randint(total // 40, total // 4, 3)
            owners[labels == label] = label // 2 * 4 + np.repeat(range(4), [*sizes, total - sizes.sum()])
        return [np.flatnonzero(owners == client) for client in range(CLIENTS)]


class Dirichlet(fedopt.Partition, name="pfllib-dirichlet"):
    """Dirichlet 0.1 over the clients that hold less than an even share, drawn until each has 40 examples."""

    def split(self, count, labels, rng):
        draws, owners, sizes = np.random.RandomState(1), np.empty(count, int), np.zeros(CLIENTS)
        while sizes.min() < 40:
            sizes[:] = 0
            for label in range(CLASSES):
                rows = draws.permutation(np.flatnonzero(labels == label))
                shares = draws.dirichlet([0.1] * CLIENTS) * (sizes < count / CLIENTS)
                ends = ((shares / shares.sum()).cumsum()[:-1] * len(rows)).astype(int)
                owners[rows] = np.searchsorted(ends, np.arange(len(rows)), "right")
                sizes += np.bincount(owners[rows], minlength=CLIENTS)
        return [np.flatnonzero(owners == client) for client in range(CLIENTS)]
