"""The built-in baselines and personalised methods."""

import pytest

import fedopt
from tests.effects.support import FORKED, ONE_CORE, THREADS, simulate
from tests.methods.plain_loops import CLIENTS, COHORTS, LR, Loops, Net
from tests.support import assert_same_state

METHODS = [
    {"name": "fedper"},
    {"name": "fedrep", "head_epochs": 2},
    {"name": "fedbabu"},
    {"name": "ditto", "mu": 0.5, "personal_epochs": 2},
    {"name": "local"},
    {"name": "pooled"},
    {"name": "feddyn", "alpha": 0.1},
    {"name": "moon", "mu": 2, "temperature": 0.4},
    {"name": "fedsam", "rho": 0.2},
    {"name": "fedntd", "beta": 0.7, "temperature": 2},
    {"name": "fedlc", "tau": 0.8},
    {"name": "q-ffl", "q": 2},
    {"name": "afl", "lr": 1.5, "step": "projected"},
    {"name": "afl", "lr": 1.5, "step": "bregman"},
]
every_method = pytest.mark.parametrize("method", METHODS, ids=lambda method: method["name"])
WITH_MOMENTUM = {"momentum": 0.5, "weight_decay": 0.01}


class InCohorts(fedopt.Sampler, name="in-cohorts"):
    def sample(self, context):
        return [0] if len(context.available) == 1 else COHORTS[context.round - 1]


def run(method, model, rounds=4, optimizer=None, client=None, **settings):
    client = {"batch_size": 4, "shuffle": False, "optimizer": {"lr": LR, **(optimizer or {})}} | (
        client or {}
    )
    settings = {"server": {"sampler": "in-cohorts"}, "client": client, "algorithm": method} | settings
    return simulate(model, rounds, CLIENTS, **settings)


@every_method
@pytest.mark.parametrize(
    ("norm", "optimizer", "path"),
    [
        (False, {}, {"executor": FORKED}),
        (True, WITH_MOMENTUM, {"executor": THREADS}),
        (True, {}, {"executor": ONE_CORE, "stack": False}),
    ],
    ids=["plain-sgd", "momentum", "autograd"],
)
def test_a_method_equals_a_plain_loop(method, norm, optimizer, path):
    result, summary = run(method, Net(norm), optimizer=optimizer, **path)
    assert ("stacked, up to" in summary) == path.get("stack", True), summary
    loops, settings = Loops(norm, **optimizer), dict(method)
    getattr(loops, settings.pop("name").replace("-", "_"))(**settings)
    if method["name"] != "local":  # whose server has no model to speak of
        assert_same_state(result.model, loops.server)
    for client, model in loops.own.items():
        assert_same_state(result.client_model(str(client)), model)
