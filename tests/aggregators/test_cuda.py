import pytest

import fedopt
from tests.support import assert_same_state, random_clients

RULES = ["ida", "median", "trimmed-mean", "multi-krum", "geometric-median", "norm-clip"]


@pytest.mark.cuda
@pytest.mark.parametrize(
    "settings",
    [
        *({"server": {"aggregator": rule, "clients_per_round": 30}} for rule in RULES),
        {"server": {"aggregator": "median"}, "gather_mib": 1e-4},
        *({"compression": name} for name in ("bf16", "int8", "top-k")),
        {"privacy": {"clip_quantile": 0.5, "secret": False, "public_schema": True}},
        {"faults": {"noisy_labels": 0.3, "sign_flip": 0.2, "stragglers": 0.3}},
    ],
)
def test_a_gpu_gives_the_cpus_model(settings):
    model, clients = {"name": "linear", "dtype": "float64"}, random_clients([9] * 30)
    on_gpu, on_cpu = (
        fedopt.simulate(
            model=model, clients=clients, algorithm="fedavg", rounds=2, device=device, **settings
        ).model
        for device in ("cuda", "cpu")
    )
    assert_same_state(on_gpu.cpu(), on_cpu, tolerance=1e-8)
