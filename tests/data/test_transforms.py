"""Cropping, flipping and normalisation."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedopt
from tests.data.helpers import everything, load, write_pictures
from tests.support import assert_same_state, random_clients

NORMALIZE = {"mean": [0.2, 0.5, 0.7], "std": [0.5, 0.25, 2]}
MEAN, STD = (torch.tensor(own, dtype=torch.float64).view(3, 1, 1) for own in NORMALIZE.values())
ALL = {"crop": 1, "flip": True, "normalize": NORMALIZE}


def test_training_sees_every_shift_and_mirror_and_testing_sees_none():
    picture, seen = torch.rand(3, 5, 6, dtype=torch.float64), {True: [], False: []}

    class Spy(nn.Linear):
        def forward(self, pictures):
            seen[self.training].extend(pictures.detach().numpy())
            return super().forward(pictures.flatten(1))

    data = picture.expand(150, 3, 5, 6), torch.arange(150) % 2
    fedopt.simulate(
        clients=[data] * 2, test=data, data=ALL, model=Spy(90, 2).double(), rounds=1, algorithm="fedavg"
    )
    shifts = [
        F.pad(picture, (1,) * 4)[:, top : top + 5, left : left + 6] for top in range(3) for left in range(3)
    ]
    expected = torch.stack([(own - MEAN) / STD for shift in shifts for own in (shift, shift.flip(2))])
    for training, wanted in ((True, set(range(18))), (False, {8})):
        distance, nearest = (
            (torch.tensor(np.array(seen[training]))[:, None] - expected).abs().amax((2, 3, 4)).min(1)
        )
        assert distance.max() < 1e-12 and set(nearest.tolist()) == wanted


@pytest.mark.parametrize("form", [tuple, lambda client: list(zip(*client, strict=True))])
def test_the_seed_alone_decides_on_the_stacked_and_the_plain_path(form):
    clients = random_clients([13, 7, 22, 22], shape=(3, 6, 6))

    def train(clients, data=ALL, **settings):
        model = {"name": "mlp", "hidden": 5, "dtype": "float64"}
        shared = {"rounds": 2, "algorithm": "fedavg", "client": {"batch_size": 4, "epochs": 2}}
        return fedopt.simulate(clients=clients, data=data, model=model, **shared, **settings).model

    stacked = train(list(map(form, clients)))
    assert_same_state(stacked, train(clients, stack=False))
    assert not torch.allclose(stacked[1].weight, train(clients, {"normalize": NORMALIZE})[1].weight)


@pytest.mark.parametrize("name", ["images", "npz", "digits"])
def test_prediction_normalises_as_training_did(tmp_path, name):
    data, new = {"name": name}, np.random.default_rng(0).integers(256, size=(4, 3, 12, 12), dtype=np.uint8)
    if name == "images":
        data["path"] = write_pictures(tmp_path / "pictures", ["cat", "dog"], 10)
    elif name == "npz":
        np.savez(
            data.setdefault("path", tmp_path / "a.npz"),
            x=np.concatenate([new + n for n in range(9)]),
            y=np.arange(36) % 2,
        )
    else:
        new = new[:, :1, :8, :8]
    settings = {"data": {**data, **ALL, "normalize": {"mean": 0.5, "std": 0.25}}, "partition": {"clients": 2}}
    torch.testing.assert_close(
        everything(load(**settings).test).inputs, everything(load(data=data).test).inputs * 4 - 2
    )
    model = fedopt.simulate(**settings, model="linear", rounds=1, out=tmp_path / "run").model
    expected = model(torch.from_numpy(new) / 255 * 4 - 2).softmax(1).detach()
    np.testing.assert_allclose(
        fedopt.predict(tmp_path / "run", new).filter(like="probability"), expected, atol=1e-5
    )
    later = load(data=data, server={"warm_start": tmp_path / "run"})
    assert later.description.encoding["normalize"] == {"mean": 0.5, "std": 0.25}


def test_pictures_are_not_moved_away_from_their_masks():
    with pytest.raises(fedopt.SettingsError, match="not their masks"):
        load(
            data={
                "name": "python",
                "clients": [(torch.rand(4, 1, 8, 8), torch.zeros(4, 8, 8).long())],
                "flip": True,
            }
        )


@pytest.mark.parametrize(
    ("shape", "data", "message"),
    [
        ((6,), {"crop": 1}, r"data\.crop: it needs pictures"),
        ((1, 8, 8), {"crop": 32}, "out of view"),
        ((8, 8, 3), {"flip": True}, r"\[channels, height, width\]"),
        ((1, 8, 8), {"normalize": "imagenet"}, "3 values of mean"),
        ((1, 8, 8), {"normalize": True}, "only the built-in picture sets"),
    ],
)
def test_what_is_no_picture_or_does_not_fit_is_refused(shape, data, message):
    with pytest.raises(fedopt.SettingsError, match=message):
        load(data={"name": "python", "clients": random_clients([4], shape), **data})
