import pytest

from fedopt.sweeps.run import sweep

QUICK = {"rounds": 3, "model": "linear", "algorithm": "fedavg", "partition": {"clients": 3}}


@pytest.fixture
def run_study(tmp_path):
    def run(base=None, **keys):
        return sweep(out=tmp_path / "study", base={**QUICK, **(base or {})}, **{"workers": 2, **keys})

    return run
