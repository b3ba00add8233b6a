import numpy as np
import pytest
import torch

import fedopt
from fedopt.data.sources.npz import Npz
from tests.data.helpers import everything, load

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 4)), np.arange(30) % 3


def saved(tmp_path, settings=None, **arrays):
    np.savez(tmp_path / "data.npz", **arrays)
    return load(data={"name": "npz", "path": tmp_path / "data.npz", **(settings or {})})


@pytest.mark.parametrize(
    "names",
    [
        "x y x_test y_test",
        "X_train y_train X_test y_test",
        "train_images train_labels test_images test_labels",
    ],
)
def test_usual_names(tmp_path, names):
    dealt = saved(tmp_path, **dict(zip(names.split(), (X, Y[:, None], X[:5], Y[:5]), strict=True)))
    assert np.array_equal(everything(dealt.train.examples).inputs, X) and len(dealt.test) == 5
    assert dealt.labels.tolist() == Y.tolist()


def test_a_client_array_gives_natural_clients_and_local_tests(tmp_path):
    site = np.array(["b", "a"])[np.arange(30) % 2]
    x = np.arange(30.0)[:, None]
    dealt = saved(tmp_path, {"client": "site", "inputs": "scan"}, scan=x, y=Y, site=site)
    train, test = (everything(p.examples, p.share(0)).inputs for p in (dealt.train, dealt.local_test))
    assert dealt.train.name(0) == "a" and 2 <= len(test) < len(train)
    assert sorted(torch.cat([train, test]).flatten().tolist()) == list(range(1, 30, 2))


def test_bytes_are_pictures_in_training_and_prediction(tmp_path):
    pixels = RNG.integers(256, size=(30, 8, 6, 3), dtype=np.uint8)
    dealt = saved(tmp_path, {"test_fraction": 0}, x=pixels, y=Y)
    expected = torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255
    torch.testing.assert_close(everything(dealt.train.examples).inputs, expected)
    for given in (tmp_path / "data.npz", pixels, expected):
        assert torch.equal(everything(Npz().read_inputs(given, dealt.description).examples).inputs, expected)


def test_a_folder_has_a_client_for_each_file(tmp_path):
    np.savez(tmp_path / "north.npz", X[:10], np.array(["flu", "cold"] * 5))
    np.savez(tmp_path / "south.npz", X[10:], np.array([" flu", "well"] * 10))
    dealt, source = load(data={"name": "npz", "path": tmp_path}), Npz()
    assert dealt.description.classes == ("cold", "flu", "well")
    train, *_ = source.open_site(tmp_path / "south.npz", "south", 0).split(dealt.description)
    torch.testing.assert_close(everything(train), everything(dealt.train.examples, dealt.train.share(1)))
    np.savez(tmp_path / "west.npz", X[:, :3], np.array(["flu"] * 30))
    with pytest.raises(fedopt.InputError, match=r"west.*\[3\].*\[4\]"):
        load(data={"name": "npz", "path": tmp_path})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"scan": X, "y": Y}, r"data\.inputs.*scan"),
        ({"x": X}, r"data\.label"),
        ({"x": X, "y": Y[:7]}, r"\[30, 7\]"),
        ({"x": np.where(np.arange(30)[:, None] == 4, np.nan, X), "y": Y}, "'x': row 4"),
        ({"x": X.astype(object), "y": Y}, "cannot read"),
        ({"x": X, "y": Y, "x_test": X, "y_test": Y + 1}, "label '3'"),
    ],
)
def test_bad_files_are_named(tmp_path, arrays, message):
    with pytest.raises(fedopt.InputError, match=message):
        saved(tmp_path, **arrays)
