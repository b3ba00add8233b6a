import numpy as np
import pytest
import torch
from torch import nn

import fedopt
from fedopt.config.builder import load_federation
from fedopt.config.resolve import resolve
from fedopt.data.federation import federate
from fedopt.faults.settings import Faults
from tests.scripted import Vector, scripted_engine
from tests.support import assert_same_state, random_clients

MODEL = nn.Linear(6, 3).double()


def trained(clients, **settings):
    return fedopt.simulate(
        **{"model": MODEL, "algorithm": "fedavg", "rounds": 1, **settings}, clients=clients
    )


def members(group, share, population):
    return Faults.model_validate({group: share}).members(group, 0, population)


def test_a_group_has_its_share_and_grows_by_adding_members():
    few, many = members("sign_flip", 0.2, 50), members("sign_flip", 0.5, 50)
    assert (few.sum(), many.sum()) == (10, 25)
    assert many[few].all()


@pytest.mark.parametrize(("group", "factor"), [("sign_flip", -3), ("scaled", 3)])
def test_members_send_a_multiple_of_their_update(group, factor):
    clients = random_clients([6, 6, 6, 6])
    changes = torch.stack([trained([own]).model.weight - MODEL.weight for own in clients])
    changes[members(group, 0.5, 4)] *= factor
    result = trained(clients, faults={group: {"share": 0.5, "scale": 3}})
    torch.testing.assert_close(result.model.weight, MODEL.weight + changes.mean(0))


def test_flipped_labels_equal_data_that_was_flipped():
    clients = random_clients([6, 9, 4, 7])
    flipped = [
        (x, 2 - y if own else y)
        for (x, y), own in zip(clients, members("flipped_labels", 0.5, 4), strict=True)
    ]
    assert_same_state(trained(clients, faults={"flipped_labels": 0.5}).model, trained(flipped).model)


def test_noisy_labels_are_wrong_at_their_rate_in_their_clients_alone():
    config = resolve({"model": "linear", "faults": {"noisy_labels": {"share": 0.3, "rate": 0.4}}})
    federation = federate(config.data, config.partition, config.seed)
    clean = federation.train
    noisy = load_federation(config)[1].train
    order = torch.from_numpy(clean.order)
    shifts = ((noisy.examples.take(order).targets - clean.examples.take(order).targets) % 10).numpy()
    in_group = members("noisy_labels", 0.3, 10)[clean.owners()]
    assert not shifts[~in_group].any()
    assert (shifts[in_group] > 0).mean() == pytest.approx(0.4, abs=0.06)
    assert set(shifts) == set(range(10))


def test_stragglers_take_a_part_of_their_steps():
    clients, client = random_clients([6, 9, 4, 7]), {"batch_size": "full"}
    alone = [
        trained([own], client=client | {"steps": 3 if slow else 10}).model.weight * len(own[1]) / 26
        for own, slow in zip(clients, members("stragglers", 0.5, 4), strict=True)
    ]
    result = trained(
        clients, client=client | {"steps": 10}, faults={"stragglers": {"share": 0.5, "work": 0.3}}
    )
    torch.testing.assert_close(result.model.weight, sum(alone))


def test_drop_outs_come_at_their_rate_and_only_cost_their_round(caplog):
    settings = {"faults": {"dropout": 0.4}, "server": {"quorum": 2}, "rounds": 300}
    engine = scripted_engine(Vector(1), 4, lambda *_: {"delta": [-1.0]}, **settings)
    rows = [engine.run_round().row for _ in range(300)]
    assert np.mean([len(cohort) for cohort in engine.executor.cohorts]) == pytest.approx(2.4, abs=0.15)
    lost = [row for row in rows if not row["clients"]]
    assert len(lost) == sum(len(cohort) < 2 for cohort in engine.executor.cohorts) > 0
    assert all(row["train_loss"] is None for row in lost)
    assert engine.model.weights.parameters.item() == 300 - len(lost)
    assert not caplog.text


def test_faults_that_make_no_sense_are_refused():
    clients = random_clients([5, 5])
    with pytest.raises(fedopt.SettingsError, match="fedsgd takes none"):
        trained(clients, algorithm="fedsgd", faults={"stragglers": 0.5})
    with pytest.raises(fedopt.SettingsError, match="needs class labels"):
        trained([(x, x[:, :3]) for x, _ in clients], faults={"noisy_labels": 0.5})
    with pytest.raises(fedopt.SettingsError, match="for simulations"):
        scripted_engine(Vector(1), 2, None, simulated=False, faults={"sign_flip": 0.5})
