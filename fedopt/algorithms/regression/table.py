"""A fit as a table of coefficients, in the columns' own units."""

import numpy as np
import pandas as pd
from scipy import stats

from fedopt.algorithms.regression.fit import Fit
from fedopt.algorithms.regression.terms import INTERCEPT, references
from fedopt.core.messages import Tensors

CONFIDENCE = 0.95


def coefficient_table(fit: Fit, state: Tensors) -> pd.DataFrame:
    description, terms = fit.loss.description, fit.terms
    label = description.encoding.get("label", {}) if fit.loss.name == "squared" else {}
    units = np.diag([1 / term.std for term in terms])
    shift = np.zeros(len(terms))
    if terms[0].name == INTERCEPT:
        units[0] -= [term.mean / term.std for term in terms]
        shift[0] = label.get("mean", 0)
    units = np.kron(np.eye(fit.equations), units * label.get("std", 1))
    estimates = units @ state["trial"].numpy() + np.tile(shift, fit.equations)
    errors = np.sqrt((units @ state["covariance"].numpy() * units).sum(1))
    table = pd.DataFrame(
        {
            "name": [term.name for term in terms] * fit.equations,
            "coefficient": estimates,
            "standard_error": errors,
        }
    )
    distribution = stats.t(fit.degrees_of_freedom(state))
    reach = distribution.ppf((1 + CONFIDENCE) / 2) * table.standard_error
    table["lower"], table["upper"] = estimates - reach, estimates + reach
    table["p_value"] = 2 * distribution.sf((table.coefficient / table.standard_error).abs())
    if fit.loss.name != "squared":  # of odds, rates or hazards
        with np.errstate(over="ignore"):
            table[["ratio", "ratio_lower", "ratio_upper"]] = np.exp(table[["coefficient", "lower", "upper"]])
    if held := references(terms, state["present"].bool().tolist()):
        table["reference"] = [
            held[t.column].category if t.column in held else "" for t in terms
        ] * fit.equations
    if description.classes:
        table["class"] = np.repeat(description.classes[1:], len(terms))
        table["reference_class"] = description.classes[0]
    return table[fit.fitted(state).numpy()].reset_index(drop=True)
