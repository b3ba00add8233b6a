"""The definition of privacy, for every data source: two federations that differ in one client.

Both runs get the same noisy means, as if by chance. Everything else that they store, show or return
must then be equal to the byte, since it may follow only from those and from what is public.
"""

import gzip
import json
import shutil
import string
import struct
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from torch import nn

import fedopt
from fedopt.data.source import Source
from fedopt.data.sources.digits import Digits
from fedopt.data.sources.mnist import FILES
from fedopt.data.sources.synthetic import Synthetic
from fedopt.privacy.mechanism import ClippedSum, Release
from fedopt.report.page import write_report

LAST = "cy"  # the client that differs
ILLNESSES = ["cold", "flu", "hiv"]
LSTM = {"name": "lstm", "embedding": 2, "hidden": 3, "layers": 1}
SCHEMA = {"label": "y", "features": {"a": {"mean": 0, "std": 1}, "b": {"mean": 0, "std": 2}}}


def rows(other):
    """Inputs and labels by client. In the other federation, one has more rows and the only label 2."""
    held = {}
    for seed, name in enumerate(["ann", "bo", LAST]):
        odd = other and name == LAST
        rng, size = np.random.default_rng([seed, odd]), 23 if odd else 10
        held[name] = rng.normal(5 * odd, 1, (size, 2)).astype(np.float32), np.arange(size) % (2 + odd)
    return held


def pooled(other):
    held = rows(other)
    x, y = map(np.concatenate, zip(*held.values(), strict=True))
    return x, y, np.repeat(list(held), [len(y) for _, y in held.values()])


def own_module(other):
    return {"clients": rows(other), "test": rows(False)["ann"], "model": lambda: nn.Linear(2, 4)}


def own_module_and_an_empty_client(other):
    return own_module(False) | {"clients": rows(False) | ({LAST: []} if other else {})}


def own_module_and_loss(other):
    return own_module(other) | {"loss": nn.CrossEntropyLoss(label_smoothing=0.1), "trackers": ["tensorboard"]}


def tokens(other):
    return {name: (np.tile(y[:, None], 3 + y.max()) * 3, y % 2) for name, (_, y) in rows(other).items()}


def own_module_of_tokens(other):
    return {"clients": tokens(other), "model": lambda: nn.EmbeddingBag(9, 2)}


def declared_tokens(other):
    clients = {name: (x[:, :3], y) for name, (x, y) in tokens(other).items()}
    return {"clients": clients, "data": {"classes": 2, "tokens": 9}, "model": LSTM}


def declared_names(other):
    clients = {name: (x, np.array(ILLNESSES)[y]) for name, (x, y) in rows(other).items()}
    return {
        "clients": clients,
        "data": {"classes": ILLNESSES},
        "partition": {"name": "natural", "local_test": 0.3},
    }


def write_table(path, x, y, sites):
    lines = (f"{a},{b},{ILLNESSES[label]},{site}\n" for (a, b), label, site in zip(x, y, sites, strict=True))
    Path(path).write_text("a,b,y,site\n" + "".join(lines))


def table_folder(other):
    for name, (x, y) in rows(other).items():
        write_table(f"data/{name}.csv", x, y, [name] * len(y))
    return {"data": {"name": "table", "path": "data", "classes": ILLNESSES, **SCHEMA}}


def table_column(other):
    write_table("data/all.csv", *pooled(other))
    return {
        "data": {
            "name": "table",
            "path": "data/all.csv",
            "site_column": "site",
            "classes": ILLNESSES,
            **SCHEMA,
        }
    }


def table_of_people(other):
    """Only the client that differs has several rows of one patient."""
    settings, table = table_column(other), pd.read_csv("data/all.csv")
    table["patient_id"] = np.where(other & (table["site"] == LAST), 100 + table.index // 4, table.index)
    table.to_csv("data/all.csv", index=False)
    return settings


def table_dealt_again(other):
    return table_folder(other) | {"partition": {"name": "iid", "clients": 3}}


def images(other):
    for name, (x, y) in rows(other).items():
        for row, label in enumerate(y):
            (folder := Path("data", name, ILLNESSES[label])).mkdir(parents=True, exist_ok=True)
            Image.new("L", (len(y), 4), int(abs(x[row, 0]) * 20)).save(folder / f"{row}.png")
    return {"data": {"name": "images", "path": "data", "classes": ILLNESSES, "size": 4, "channels": 1}}


def npz(other):
    x, y, owners = pooled(other)
    np.savez("data/all.npz", x=x, y=y, who=owners, x_test=x[::2], y_test=y[::2])
    data = {"name": "npz", "path": "data/all.npz", "client": "who", "classes": [0, 1, 2]}
    return {"data": data, "privacy": {"public_schema": True}}


def hf(other):
    datasets = pytest.importorskip("datasets")
    datasets.disable_progress_bars()
    whole = datasets.Dataset.from_dict(dict(zip(("x", "label", "who"), pooled(other), strict=True)))
    datasets.DatasetDict(train=whole, test=whole).save_to_disk("data/all")
    data = {"name": "hf", "path": "data/all", "client": "who", "classes": [0, 1, 2]}
    return {"data": data, "privacy": {"public_schema": True}}


def play(last):
    Path("data/play.txt").write_text(f"ann:\n{'to be ' * 20}\n\nbo:\n{'or not ' * 20}\n\nal:\n{last}\n")
    return {"name": "speakers", "path": "data/play.txt", "length": 4, "min_characters": 50}


def speakers(other):
    """`al` has the only Z, in the federation in which it says anything."""
    data = play("Zounds " * 30 if other else "")
    return {"data": data | {"alphabet": string.ascii_letters + " \n"}, "model": LSTM}


def speakers_of_public_schema(other):
    return {
        "data": play("not to be " * (30 if other else 1)),
        "model": LSTM,
        "privacy": {"public_schema": True},
    }


def synthetic(other):
    return {"data": {"name": "synthetic", "clients": 3, "size": 20, "features": 2, "classes": 3}}


def digits(other):
    return {"data": "digits", "partition": {"name": "iid", "clients": 3}}


def mnist(other, name="mnist"):
    pixels, labels = np.arange(48, dtype=np.uint8).reshape(12, 2, 2), np.arange(12, dtype=np.uint8) % 3
    own = labels + np.uint8(other) * (np.arange(12) == 5) * np.uint8(7)
    for file, values in zip(FILES, (pixels, own, pixels, labels), strict=True):
        header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
        Path("data", file).write_bytes(gzip.compress(header + values.tobytes()))
    return {"data": {"name": name, "path": "data"}, "partition": {"name": "iid", "clients": 3}}


def fashion_mnist(other):
    return mnist(other, "fashion-mnist")


def leaf(other):
    for split in ("train", "test"):
        users = {name: {"x": x.tolist(), "y": y.tolist()} for name, (x, y) in rows(other).items()}
        content = {
            "users": list(users),
            "num_samples": [len(own["y"]) for own in users.values()],
            "user_data": users,
        }
        Path("data", split).mkdir()
        Path("data", split, "all.json").write_text(json.dumps(content))
    return {"data": {"name": "leaf", "path": "data", "classes": [0, 1, 2]}}


CASES = [
    *(own_module, own_module_and_an_empty_client, own_module_and_loss, own_module_of_tokens),
    *(
        declared_tokens,
        declared_names,
        table_folder,
        table_column,
        table_of_people,
        table_dealt_again,
        images,
        npz,
        hf,
    ),
    *(speakers, speakers_of_public_schema, synthetic, digits, mnist, fashion_mnist, leaf),
]
SERVER_TESTS = [own_module, own_module_and_an_empty_client, own_module_and_loss, digits, mnist, fashion_mnist]


@pytest.fixture
def both(tmp_path, monkeypatch):
    """Gives what `observe(other)` does for each federation, played in the same, emptied folder."""
    draw, load = Synthetic._draw, Digits.load

    def release(self, *terms):
        noise = torch.randn(self._sum.shape, generator=torch.Generator().manual_seed(terms[-1]))
        return Release(noise.to(self._sum) / 10, torch.tensor(1.0, dtype=torch.float64))

    def other_draw(self, owners, rng):
        x, y = draw(self, owners, rng)
        x[owners == 2], y[owners == 2] = 5, 0
        return x, y

    def other_load(self, seed):
        corpus = load(self, seed)
        corpus.train.whole.targets[0] = corpus.labels[0] = 9 - corpus.labels[0]
        return corpus

    def played(observe, other):
        for name in ("data", "run"):
            shutil.rmtree(name, ignore_errors=True)
        Path("data").mkdir()
        if other:  # these two read no file
            monkeypatch.setattr(Synthetic, "_draw", other_draw)
            monkeypatch.setattr(Digits, "load", other_load)
        return observe(other)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ClippedSum, "release", release)
    return lambda observe: (played(observe, False), played(observe, True))


def stored():
    def content(path):
        if path.suffix != ".safetensors":
            return path.read_bytes()
        with safe_open(path, "pt") as file:  # whose header lists the metadata in any order
            return file.metadata(), {name: file.get_tensor(name).tolist() for name in file.keys()}  # noqa: SIM118

    return {str(path): content(path) for path in Path("run").rglob("*") if path.is_file()}


def settings_of(case, other):
    own = case(other)
    return {
        "model": "linear",
        "rounds": 3,
        **own,
        "privacy": {"noise_multiplier": 1, **own.get("privacy", {})},
    }


@pytest.mark.parametrize("case", CASES)
def test_all_that_a_run_stores_shows_and_returns_is_the_same(case, both, capfd, caplog):
    def observe(other):
        settings, called = settings_of(case, other), []
        capfd.readouterr(), caplog.clear()
        result = fedopt.simulate(**settings, out="run", progress=True, callbacks=[called.append])
        # What the readers find odd in a file goes to the log, for whoever holds the file.
        logged = [each.message for each in caplog.records if not each.name.startswith("fedopt.data.")]
        return stored() | {
            "history": result.history,
            "callbacks": called,
            "description": dict(result.description),
            "config": result.config.dump(),
            "data": repr(result.config.data),
            "model": {name: tensor.tolist() for name, tensor in result.model.state_dict().items()},
            "console": (capfd.readouterr(), logged),
        }

    one, other = both(observe)
    assert one == other
    assert ("test_loss" in one["history"][-1]) == (case in SERVER_TESTS)


@pytest.mark.parametrize("case", [case for case in CASES if case is not table_dealt_again])
def test_one_client_changes_no_update_but_its_own(case, both, monkeypatch):
    def observe(other):
        sent = {}

        def add(self, updates):
            sent.update(zip(updates.clients, updates.tensors["delta"].clone(), strict=True))

        monkeypatch.setattr(ClippedSum, "add", add)
        fedopt.simulate(**settings_of(case, other) | {"rounds": 1}, client={"batch_size": 3}, out="run")
        return sent

    one, other = both(observe)
    same = [client for client in one.keys() & other.keys() if (one[client] - other[client]).norm() < 1e-5]
    assert len(same) == 2 and len(one.keys() | other.keys()) == 3


def test_every_source_has_a_case():
    built_in = {name for name, kind in Source.registered().items() if kind.__module__.startswith("fedopt.")}
    named = {case.__name__.replace("_", "-") for case in CASES}
    several, like_mnist = {"python", "table"}, {"cifar10", "cifar100", "emnist"}  # with a fixed description
    assert built_in - named == several | like_mnist


@pytest.mark.parametrize("case", [declared_names, table_folder])
def test_all_that_a_sweep_and_its_report_store_is_the_same(case, both):
    def observe(other):
        base = settings_of(case, other)
        if "clients" in base:
            base["data"] |= {"name": "python", "test": base["clients"]["ann"], "clients": base.pop("clients")}
        fedopt.sweep(base=base, grid={"algorithm": ["fedavg", "auto"]}, out="run", workers=1)
        write_report("run", formats=[])
        return stored()

    one, other = both(observe)
    assert one == other


def test_a_sweep_stores_no_error_that_quotes_a_client(both):
    def observe(other):
        data = {"name": "python", "clients": rows(False), "classes": 2}
        data["clients"][LAST] = np.ones((4, 7 + other), np.float32), [0, 1, 0, 1]
        fedopt.sweep(base={"data": data, "model": "linear", "privacy": {}}, out="run", workers=1)
        return stored()

    one, other = both(observe)
    assert one == other and b"failed" in b"".join(one.values())


@pytest.mark.parametrize(
    ("settings", "missing"),
    [
        (lambda: declared_names(True) | {"data": {}}, "data.classes"),
        (lambda: declared_names(True) | {"data": {}, "model": nn.Linear(2, 3)}, "data.classes"),
        (lambda: {"clients": rows(True)}, "data.classes"),
        (
            lambda: {"clients": rows(True), "model": lambda num_classes: nn.Linear(2, num_classes)},
            "data.classes",
        ),
        (lambda: declared_tokens(True) | {"data": {"classes": 2}}, "data.tokens"),
        (lambda: {"data": play("Zounds " * 30), "model": LSTM}, "data.alphabet"),
        (
            lambda: own_module_of_tokens(True) | {"model": lambda input_shape: nn.EmbeddingBag(9, 2)},
            "one shape",
        ),
        (lambda: {"clients": frames(), "model": nn.Linear(2, 2)}, "in one order"),
    ],
)
def test_what_would_be_read_from_clients_must_be_declared_or_called_public(
    settings, missing, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    given = {"model": "linear", "rounds": 1, "out": "run", **settings()}
    with pytest.raises(fedopt.SettingsError, match=missing):
        fedopt.simulate(**given, privacy={"noise_multiplier": 1})
    assert not any(stored().values())
    assert fedopt.simulate(**given, privacy={"noise_multiplier": 1, "public_schema": True}).history


def frames():
    orders = (["b", "a"], ["a", "b"], ["a", "b"])
    return [
        (pd.DataFrame(x, columns=own), y) for own, (x, y) in zip(orders, rows(False).values(), strict=True)
    ]


@pytest.mark.parametrize(("loss", "width"), [(None, 4), ("logistic", 1), (nn.MultiMarginLoss(), 3)])
def test_an_own_model_with_integer_labels_trains_and_predicts_as_if_its_classes_were_declared(loss, width):
    clients, model = rows(False), nn.Linear(2, width)
    settings = {"clients": clients, "test": clients["ann"], "model": model, "loss": loss, "rounds": 2}
    settings["privacy"] = {"noise_multiplier": 0.1, "secret": False}
    bare, declared = fedopt.simulate(**settings), fedopt.simulate(**settings, data={"classes": max(2, width)})
    assert bare.history[-1] | {"seconds": 0} == declared.history[-1] | {"seconds": 0}
    pd.testing.assert_frame_equal(*(fedopt.predict(run, clients["bo"][0]) for run in (bare, declared)))


def test_an_own_model_of_one_input_predicts_from_a_flat_array():
    x = torch.arange(4.0)
    result = fedopt.simulate(clients=[(x, x)] * 2, model=nn.Linear(1, 1), rounds=1, privacy={})
    assert fedopt.predict(result, x)["prediction"].tolist() == result.model(x[:, None]).flatten().tolist()


def test_a_label_beyond_an_own_models_scores_is_refused():
    with pytest.raises(fedopt.InputError, match="3 classes, and the model gives 2"):
        fedopt.simulate(clients=rows(True), model=nn.Linear(2, 2), privacy={"noise_multiplier": 1})
