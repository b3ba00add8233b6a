import pytest
import torch
from torch import nn

import fedopt
from fedopt.core.validation import validate
from fedopt.data.description import Description
from fedopt.models.base import Model
from fedopt.models.copying import clone, move
from tests.support import assert_same_state, random_clients

NET = """
from torch import nn

def build(in_features, outputs, hidden=4):
    return nn.Sequential(nn.Flatten(), nn.Linear(in_features, hidden), nn.Tanh(), nn.Linear(hidden, outputs))

def needy(depth): ...

def nothing(): ...

def broken():
    raise KeyError("weights")
"""


def build(settings, shape, **rest):
    return validate(Model, settings).build(Description(input_shape=shape, outputs=10, **rest))


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("mlp", (1, 28, 28), 199_210),
        ("cnn", (1, 28, 28), 1_663_370),
        ("lenet", (1, 28, 28), 44_426),
        ("resnet18", (3, 32, 32), 11_173_962),
        ("resnet18", (3, 224, 224), 11_181_642),
    ],
)
def test_published_sizes(name, shape, parameters):
    with torch.device("meta"):
        assert sum(tensor.numel() for tensor in build(name, shape).parameters()) == parameters


@pytest.mark.parametrize("shape", [(1, 8, 8), (8, 8), (3, 1, 3), (3, 16, 17), (2, 15, 90), (3, 70, 70)])
@pytest.mark.parametrize(("name", "norm"), [("lenet", "none"), ("cnn", "batch"), ("resnet18", "group")])
def test_any_size_of_image_fits(name, norm, shape):
    model = build({"name": name, "width": 0.1, "norm": norm}, shape)
    assert model(torch.rand(2, *shape)).shape == (2, 10)


def test_the_lstm_sees_only_the_past():
    model = build({"name": "lstm", "hidden": 6}, (5,), tokens=7, per_position=True)
    scores = model(torch.tensor([[1, 2, 3, 4, 5], [1, 2, 3, 6, 0]]))
    assert torch.allclose(scores[0, :3], scores[1, :3]) and not torch.allclose(scores[0, 3], scores[1, 3])
    assert build({"name": "lstm", "hidden": 6}, (1, 8, 8))(torch.rand(2, 1, 8, 8)).shape == (2, 10)


@pytest.mark.parametrize("shape", [(60,), (28, 28, 3)])
def test_convolutions_refuse_what_is_no_image(shape):
    with pytest.raises(fedopt.SettingsError, match="channels, height, width"):
        build("lenet", shape)


def test_a_model_from_a_file_reruns_from_its_run_folder(tmp_path, monkeypatch):
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.chdir(tmp_path)
    first = fedopt.simulate(model={"name": "net.py:build", "hidden": 7}, rounds=2, out="run")
    monkeypatch.chdir(tmp_path / "run")
    assert first.model[1].weight.shape == (7, 64)
    assert_same_state(fedopt.simulate("config.yaml").model, first.model, 0)


@pytest.mark.parametrize(
    ("reference", "settings", "message"),
    [
        ("", {}, "net.py:build"),
        (":biuld", {}, "Did you mean 'build'"),
        (":build", {"hiden": 3}, r"model\.hiden.*Did you mean 'hidden'"),
        (":needy", {}, r"model\.depth"),
        (":nothing", {}, "returned NoneType"),
        (":broken", {}, "KeyError"),
    ],
)
def test_mistakes_in_a_file_are_named(tmp_path, reference, settings, message):
    (tmp_path / "net.py").write_text(NET)
    with pytest.raises(fedopt.InputError, match=message):
        build({"name": f"{tmp_path}/net.py{reference}", **settings}, (4,))


def test_a_saved_config_says_what_came_from_python(tmp_path):
    clients, model = random_clients([4, 4]), nn.Linear(6, 3)
    first = fedopt.simulate(model=model, clients=clients, rounds=1, out=tmp_path)
    with pytest.raises(fedopt.SettingsError, match=r"data:.*passed in Python"):
        fedopt.simulate(tmp_path / "config.yaml")
    with pytest.raises(fedopt.SettingsError, match=r"model:.*passed in Python"):
        fedopt.simulate(tmp_path / "config.yaml", clients=clients)
    assert_same_state(
        fedopt.simulate(tmp_path / "config.yaml", clients=clients, model=model).model, first.model
    )


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_follows_full_precision(dtype):
    half, full = (
        fedopt.simulate(model={"name": "mlp", "hidden": 16, "dtype": kind}, algorithm="fedavg", rounds=4)
        for kind in (dtype, "float32")
    )
    assert half.model[1].weight.dtype == getattr(torch, dtype)
    assert half.history[-1]["test_loss"] == pytest.approx(full.history[-1]["test_loss"], rel=0.01)


def test_a_copy_keeps_gradient_hooks():
    model = nn.Linear(2, 1)
    model.weight.register_hook(lambda gradient: gradient * torch.tensor([0, 1]))
    (twin := clone(clone(model)))(torch.ones(2)).backward()
    assert twin.weight.grad.tolist() == [[0, 1]]


def test_moving_to_new_parameters_keeps_ties_and_gradient_hooks():
    model, accumulated = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)), []
    old = model[1].weight = model[0].weight
    old.register_hook(torch.zeros_like)
    old.register_post_accumulate_grad_hook(accumulated.append)
    # With this switch `to` makes new parameters, as it does for an accelerator from outside torch.
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    try:
        moved = move(model, torch.device("cpu"))
    finally:
        torch.__future__.set_overwrite_module_params_on_conversion(False)
    new = moved[0].weight
    assert new is not old and new is moved[1].weight
    moved(torch.ones(1, 2)).sum().backward()
    assert not new.grad.any() and [id(each) for each in accumulated] == [id(new)]
