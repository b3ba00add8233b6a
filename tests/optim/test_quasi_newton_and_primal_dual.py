"""BFGS, DFP and Condat-Vu reach an independent solver's optimum of the pooled data."""

import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

from tests.optim.helpers import assert_close, flat
from tests.optim.test_convex import LABELS, TARGETS, X, coefficients, fit


@pytest.mark.parametrize(("name", "rounds"), [("bfgs", 45), ("dfp", 90)])
def test_quasi_newton_fits_logistic_regression(name, rounds):
    oracle = LogisticRegression(C=1 / (0.01 * 120), tol=1e-12, solver="newton-cg").fit(X, LABELS)
    model = fit(LABELS, "logistic", rounds, optimizer={"name": name, "l2": 0.01})
    assert_close(flat(model), coefficients(oracle), 1e-6)


@pytest.mark.parametrize("given", [None, [[1, 0, -2, 0, 0, 0], [0, 0, 0, 1, 1, 1]]])
def test_condat_vu_fits_a_fused_lasso(given):
    mapping = np.diff(np.eye(6), axis=0) if given is None else np.array(given, float)
    penalised = np.pad(np.vstack([0.4 * mapping, 0.05 * np.eye(6)]), ((0, 0), (0, 1)))
    design, count = np.pad(X.numpy(), ((0, 0), (0, 1)), constant_values=1), len(penalised)
    # A quadratic programme, with a bound on each absolute value as a further variable.
    bounds = np.block([[penalised, np.eye(count)], [-penalised, np.eye(count)]])
    oracle = minimize(
        lambda v: np.square(design @ v[:7] - TARGETS.numpy()).mean() + v[7:].sum(),
        np.zeros(7 + count),
        jac=lambda v: np.append(2 * design.T @ (design @ v[:7] - TARGETS.numpy()) / 120, np.ones(count)),
        constraints={"type": "ineq", "fun": lambda v: bounds @ v, "jac": lambda v: bounds},
        method="SLSQP",
        tol=1e-15,
    )
    optimizer = {"name": "condat-vu", "penalty": 0.4, "l1": 0.05, "map": given or "differences"}
    assert_close(flat(fit(TARGETS[:, None], "squared", 500, optimizer=optimizer)), oracle.x[:7], 1e-5)
    assert np.abs(mapping @ oracle.x[:6]).min() < 1e-9
