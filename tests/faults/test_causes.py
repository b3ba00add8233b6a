import pytest

import fedopt


class Raising(fedopt.Algorithm, name="raising-in-round-1"):
    def client_update(self, work):
        raise KeyError("g")


def test_a_round_without_a_usable_update_has_the_first_exception_as_its_cause():
    with pytest.raises(fedopt.RunError, match="no usable update") as failure:
        fedopt.simulate(algorithm=Raising(), model="linear", rounds=1, server={"clients_per_round": 1})
    assert isinstance(failure.value.__cause__, KeyError)
