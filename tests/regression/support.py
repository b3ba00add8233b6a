"""Unequal, unlike sites with five kinds of outcome, and statsmodels' fit of their pooled rows."""

import numpy as np
import pandas as pd
import statsmodels.api as sm

SETTINGS = {
    "linear": {"data.label": "pressure"},
    "logistic": {"data.label": "ill"},
    "multinomial": {"data.label": "stage"},
    "poisson": {"data.label": "visits", "loss": "poisson"},
    "cox": {"data.label": "days", "data.event": "died"},
}
FEATURES = ["age", "creatinine", "smoker"]


def patients(seed=0, sizes=(60, 400, 170)):
    rng, count = np.random.default_rng(seed), sum(sizes)
    site = np.repeat(np.arange(len(sizes)), sizes)
    age, creatinine = rng.normal(50 + 8 * site, 10), rng.lognormal(-7, 0.3, count)
    smoker = rng.choice(["former", "never", "now"], count, p=[0.3, 0.5, 0.2])
    risk = (age - 58) / 20 + 800 * creatinine - 0.8 + 0.7 * (smoker == "now")
    days, followed = rng.exponential(30 * (1 + site) / np.exp(risk)), rng.exponential(90, count)
    stages = np.outer(risk, [0, 0.5, 1]) + rng.gumbel(size=(count, 3))
    return pd.DataFrame(
        {
            "site": np.array(list("abcdefghij"))[site],
            "age": age,
            "creatinine": creatinine,
            "smoker": smoker,
            "pressure": 120 + 10 * risk + rng.normal(0, 8, count),
            "ill": (rng.logistic(size=count) < risk).astype(int),
            "stage": np.array(["I", "II", "III"])[stages.argmax(1)],
            "visits": rng.poisson(40 * np.exp(risk)),
            "days": np.ceil(np.minimum(days, followed)),  # so that there are ties
            "died": (days < followed).astype(int),
        }
    )


def nested(dotted):
    settings = {}
    for key, value in dotted.items():
        section, _, inner = key.partition(".")
        settings[section] = {**settings.get(section, {}), inner: value} if inner else value
    return settings


def oracle(frame, kind, ties="breslow"):
    x = pd.get_dummies(frame[FEATURES], prefix_sep="=", drop_first=True, dtype=float)
    y = frame[SETTINGS[kind]["data.label"]]
    if kind == "cox":
        return sm.PHReg(y, x, frame.died, strata=frame.site, ties=ties).fit(tol=1e-13)
    x.insert(0, "intercept", 1.0)
    if kind == "linear":
        return sm.OLS(y, x).fit()
    if kind == "poisson":
        return sm.GLM(y, x, sm.families.Poisson()).fit(tol=1e-13)
    return (sm.Logit if kind == "logistic" else sm.MNLogit)(y, x).fit(disp=0, tol=1e-11)


def assert_equals(table, fitted):
    columns = {"coefficient": fitted.params, "standard_error": fitted.bse, "p_value": fitted.pvalues}
    for name, expected in columns.items():
        np.testing.assert_allclose(table[name], np.asarray(expected).T.ravel(), 1e-6, 1e-12, err_msg=name)
    np.testing.assert_allclose(table[["lower", "upper"]], np.asarray(fitted.conf_int()).reshape(-1, 2), 1e-5)
