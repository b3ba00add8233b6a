"""A method in plain torch runs unchanged in Flower and on Ray."""

import pytest

import fedopt
from tests.bridges.fake_grid import inside_flower  # noqa: F401
from tests.bridges.test_flower_apps import app  # noqa: F401
from tests.bridges.test_ray_cluster import executor, nodes  # noqa: F401
from tests.methods.test_hooks import SETTINGS
from tests.support import assert_same_state


@pytest.mark.parametrize("algorithm", ["centred", "own-loop"])
def test_in_flower(app, algorithm):  # noqa: F811
    app.assert_simulated(app.prepare(settings=SETTINGS | {"algorithm": algorithm}).run())


@pytest.mark.xdist_group("ray")
@pytest.mark.parametrize("algorithm", ["centred", pytest.param("own-loop", marks=pytest.mark.slow)])
def test_on_ray(executor, algorithm):  # noqa: F811
    remote = fedopt.simulate(algorithm=algorithm, executor=executor, **SETTINGS)
    assert_same_state(remote.model, fedopt.simulate(algorithm=algorithm, **SETTINGS).model)
