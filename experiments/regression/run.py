"""Seconds to fit a million rows of 50 columns: `newton` on 10 sites, and statsmodels on the pooled array.

python experiments/regression/run.py [linear] [logistic] [poisson]
"""

import sys
import time

import numpy as np
import statsmodels.api as sm
import torch

import fedopt

ROWS, COLUMNS, SITES, REPEATS = 1_000_000, 50, 10, 2


def timed(fit):
    started = time.perf_counter()
    return np.asarray(fit()), time.perf_counter() - started


def compare(kind: str, x: np.ndarray, rng: np.random.Generator) -> None:
    scores = x @ rng.normal(0, 0.1, COLUMNS)
    y, loss, model = {
        "linear": (scores + rng.normal(size=ROWS), "squared", sm.OLS),
        "logistic": ((rng.logistic(size=ROWS) < scores).astype(int), "logistic", sm.Logit),
        "poisson": (rng.poisson(np.exp(scores)).astype(float), "poisson", sm.Poisson),
    }[kind]
    clients = list(zip(torch.from_numpy(x).chunk(SITES), torch.from_numpy(y).chunk(SITES), strict=True))
    pooled, quiet = sm.add_constant(x), {} if kind == "linear" else {"disp": 0}
    ours, theirs = [], []
    for _ in range(REPEATS):
        errors, seconds = timed(
            lambda: (
                fedopt.simulate(clients=clients, algorithm="newton", loss=loss).coefficients.standard_error
            )
        )
        ours.append(seconds)
        expected, seconds = timed(lambda: model(y, pooled).fit(**quiet).bse)
        theirs.append(seconds)
        np.testing.assert_allclose(errors, expected, 1e-6)
    own, other = min(ours), min(theirs)
    print(f"{kind}: fedopt {own:.2f} s, statsmodels {other:.2f} s, ratio {other / own:.1f}", flush=True)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.normal(size=(ROWS, COLUMNS))
    for kind in sys.argv[1:] or ["linear", "logistic", "poisson"]:
        compare(kind, x, rng)
