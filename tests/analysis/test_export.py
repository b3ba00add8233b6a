"""Exported models, run by onnxruntime alone, give `predict`'s answers."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import fedopt
from fedopt.analysis.exporting import export
from tests.tables.support import clinic, save

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.xdist_group("onnx")  # the exporter takes seconds to import


def session(path):
    own = onnxruntime.InferenceSession(path)
    return own, {key: json.loads(text) for key, text in own.get_modelmeta().custom_metadata_map.items()}


@pytest.mark.parametrize(
    ("label", "settings"), [("outcome", {"loss": "logistic"}), ("cost", {"model": "mlp"})]
)
def test_a_table_goes_in_as_it_stands(tmp_path, label, settings):
    frame = clinic(60)
    data = {"name": "table", "path": save(tmp_path / "t.csv", frame), "label": label}
    fedopt.simulate(data=data, rounds=3, partition={"clients": 2}, out=tmp_path / "run", **settings)
    model, facts = session(export(tmp_path / "run", tmp_path / "model.onnx"))

    columns = [name.partition("=") for name in facts["inputs"]]
    raw = np.stack([frame[name] == value if value else frame[name] for name, _, value in columns], 1)
    (found,) = model.run(None, {"input": raw.astype(np.float32)})
    wanted = [f"probability_{name}" for name in facts["classes"]] if label == "outcome" else ["prediction"]
    assert np.isnan(raw).any() and str(tmp_path).encode() not in (tmp_path / "model.onnx").read_bytes()
    np.testing.assert_allclose(found, fedopt.predict(tmp_path / "run", frame)[wanted], rtol=1e-4)
    np.testing.assert_allclose(model.run(None, {"input": raw[:1].astype(np.float32)})[0], found[:1], 1e-5)


def test_pictures_are_normalised_inside(tmp_path):
    data = {"name": "digits", "normalize": {"mean": 0.3, "std": 0.4}, "train_examples": 100}
    result = fedopt.simulate(data=data, model="linear", rounds=1, partition={"clients": 2})
    model, _ = session(export(result, tmp_path / "model.onnx"))
    pictures = np.random.default_rng(0).random((7, 1, 8, 8), np.float32)
    expected = fedopt.predict(result, pictures).filter(like="probability")
    np.testing.assert_allclose(model.run(["probabilities"], {"input": pictures})[0], expected, atol=1e-5)


class TwoInputs(nn.Module):
    def __init__(self, branches=False):
        super().__init__()
        self.words, self.head, self.branches = nn.Embedding(9, 4), nn.Linear(4, 2), branches

    def forward(self, tokens, extra):
        if self.branches and extra.sum() > 0:
            extra = -extra
        return self.head(self.words(tokens).mean(1) + extra)


@pytest.mark.slow
def test_several_inputs_need_an_example_and_a_refusal_writes_nothing(tmp_path, capfd):
    inputs = {"tokens": torch.randint(9, (8, 5)), "extra": torch.randn(8, 4)}
    result = fedopt.simulate(model=TwoInputs(), clients=[(inputs, torch.arange(8) % 2)], rounds=1)
    with pytest.raises(fedopt.InputError, match="--example"):
        export(result, tmp_path / "model.onnx")
    model, _ = session(export(result, tmp_path / "model.onnx", example=inputs))
    shorter = inputs | {"tokens": inputs["tokens"][:, :2]}
    (found,) = model.run(None, {name: tensor.numpy() for name, tensor in shorter.items()})
    np.testing.assert_allclose(found, result.model(**shorter).softmax(1).detach(), atol=1e-5)

    result.model.branches = True
    with pytest.raises(fedopt.RunError, match="cannot export"):
        export(result, tmp_path / "branching.onnx", example=inputs)
    assert not (tmp_path / "branching.onnx").exists()
