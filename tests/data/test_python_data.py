import logging

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from torch import nn
from torch.nn import functional as F
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    Dataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
)

import fedopt
from fedopt.core.errors import InputError
from tests.data.helpers import everything, load
from tests.support import assert_same_state, plain_fedavg, random_clients

CLIENTS = random_clients([9, 5, 12])
X, Y = CLIENTS[0]
PLAIN = {
    "algorithm": "fedavg",
    "rounds": 2,
    "client": {"optimizer": {"name": "sgd", "lr": 0.1}, "batch_size": "full", "epochs": 2},
}


class Items(Dataset):
    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.make(row)


def network():
    torch.manual_seed(0)
    return nn.Linear(6, 3).double()


def reference(model, clients, **rest):
    return plain_fedavg(model, clients, lambda p: torch.optim.SGD(p, lr=0.1), 2, 2, 1000, **rest)


def given(clients, **rest):
    return load(data={"name": "python", "clients": clients}, **rest)


def padded(x, y):
    return TensorDataset(torch.cat([x, x + 1]), torch.cat([y, y]))


FORMS = {
    "arrays": lambda x, y: (x.numpy(), y.numpy().astype(np.int32)),
    "read-only, reversed, big-endian": lambda x, y: (
        np.broadcast_to(x.numpy().astype(">f8"), x.shape)[::-1],
        y.flip(0),
    ),
    "lists": lambda x, y: [x.tolist(), y.tolist()],
    "a column of bytes": lambda x, y: (x, y.to(torch.uint8).view(-1, 1)),
    "pandas": lambda x, y: (pd.DataFrame(x.numpy()), pd.Series(y.numpy(), dtype="Int64")),
    "text labels": lambda x, y: (x, pd.Series(["abc"[label] for label in y], dtype="category")),
    "signed labels": lambda x, y: (x, y - 1),
    "a dict": lambda x, y: {"features": x, "label": y},
    "TensorDataset": TensorDataset,
    "Subset": lambda x, y: Subset(Subset(padded(x, y), range(2 * len(y))[::-1]), range(len(y), 2 * len(y))),
    "ConcatDataset": lambda x, y: ConcatDataset([TensorDataset(x[:2], y[:2]), TensorDataset(x[2:], y[2:])]),
    "DataLoader": lambda x, y: DataLoader(padded(x, y), sampler=SubsetRandomSampler(range(len(y)))),
    "Dataset": lambda x, y: Items(lambda row: (x[row].numpy(), int(y[row])), len(y)),
    "Dataset of text": lambda x, y: Items(lambda row: (x[row], "abc"[y[row]]), len(y)),
    "Dataset of dicts": lambda x, y: Items(lambda r: {"x": x[r].tolist(), "y": y[r], "id": f"n{r}"}, len(y)),
    "a list of items": lambda x, y: list(zip(x, y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_trains_as_a_plain_loop(form):
    clients = [FORMS[form](*client) for client in CLIENTS]
    result = fedopt.simulate(model=network(), clients=clients, test=clients[0], **PLAIN)
    assert_same_state(result.model, reference(network(), CLIENTS))
    assert result.history[-1]["test_loss"] == pytest.approx(F.cross_entropy(result.model(X), Y).item())


def test_tensors_underneath_take_the_quick_route():
    assert given([FORMS["Subset"](X, Y), TensorDataset(X, Y), (X, Y)]).train.examples.uniform


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_slices_of_one_tensor_are_not_copied(layout):
    x = torch.randn(10, 3, 2, 2).contiguous(memory_format=layout)
    for parts, shared in (([x[1:4], x[4:]], True), ([x[4:], x[:4]], False), ([x[::2], x[1::2]], False)):
        whole = given([(part, [0] * len(part)) for part in parts]).train.examples.whole.inputs
        assert torch.equal(whole, torch.cat(parts)) and (whole.data_ptr() == parts[0].data_ptr()) == shared


def test_columns_are_aligned_by_name():
    frame = pd.DataFrame(X.numpy(), columns=list("abcdef"))
    dealt = given({"north": (frame, Y), "south": (frame[list("fedcba")], Y)})
    assert torch.equal(everything(dealt.train.examples).inputs, torch.cat([X, X]))
    assert dealt.train.name(1) == "south"


def test_clients_of_any_size_train_or_are_named(caplog):
    clients = [([], []), *random_clients([0, 1, 5, 100])]
    with caplog.at_level(logging.WARNING):
        result = fedopt.simulate(model=network(), clients=clients, **PLAIN)
    assert result.history[-1]["clients"] == 3 and "no examples" in caplog.text
    assert_same_state(result.model, reference(network(), clients[2:]))


def test_random_transforms_are_fresh_each_time_and_follow_the_seed():
    drawn = []

    def noisy(row):
        drawn.append(np.random.rand() + torch.rand(()).item())
        return X[row] + drawn[-1], Y[row]

    def run(seed):
        drawn.clear()
        return fedopt.simulate(
            model=network(), clients=[Items(noisy, 9)] * 3, seed=seed, **PLAIN
        ).model.weight

    assert torch.equal(run(0), run(0)) and not torch.equal(run(0), run(1))
    assert len(set(drawn)) >= 2 * 2 * 27


def test_a_label_that_is_drawn_with_its_input_stays_with_it():
    def turned(row):
        turns = torch.randint(4, ())
        return turns.float().view(1), turns

    inputs, targets, _ = everything(given([Items(turned, 40)]).train.examples, seed=3)
    assert torch.equal(inputs[:, 0].long(), targets)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = network()

    def forward(self, left, right):
        return self.inner(torch.cat([left, right], 1))


class Whole(Pair):
    def forward(self, batch):
        return super().forward(**batch)


@pytest.mark.parametrize(
    ("model", "form"),
    [
        (Pair, lambda a, b, y: ((a, b), y)),
        (Pair, TensorDataset),
        (Pair, lambda a, b, y: ({"right": b, "left": a}, y)),
        (Pair, lambda a, b, y: Items(lambda r: {"right": b[r], "left": a[r], "labels": y[r]}, len(y))),
        (Whole, lambda a, b, y: {"right": b, "left": a, "labels": y}),
    ],
)
def test_several_inputs(model, form):
    result = fedopt.simulate(
        model=model(), clients=[form(x[:, :2], x[:, 2:], y) for x, y in CLIENTS], **PLAIN
    )
    assert_same_state(result.model.inner, reference(network(), CLIENTS))


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words = nn.Embedding(9, 3, padding_idx=0).double()

    def forward(self, ids):
        return self.words(ids).sum(1)


def test_clients_may_differ_in_sequence_length():
    clients = [(torch.randint(9, (len(y), len(y))), y) for _, y in CLIENTS]
    assert_same_state(fedopt.simulate(model=Bag(), clients=clients, **PLAIN).model, reference(Bag(), clients))


def test_a_loaders_collate_function_pads():
    def pad(items):
        texts, labels = zip(*items, strict=True)
        return nn.utils.rnn.pad_sequence(texts, batch_first=True), torch.tensor(labels)

    items = [(torch.arange(1, 2 + row), row % 3) for row in range(7)]
    result = fedopt.simulate(model=Bag(), clients=[DataLoader(items, collate_fn=pad)], **PLAIN)
    assert_same_state(result.model, reference(Bag(), [pad(items)]))
    with pytest.raises(fedopt.InputError, match=r"client 0.*differ in shape.*collate_fn"):
        given([items])


def test_the_loss_says_what_targets_mean():
    def margin(outputs, signs):
        return (1 - outputs[:, 0] * signs).relu().mean()

    signed = [(x, (y > 0) * 2 - 1) for x, y in CLIENTS]
    result = fedopt.simulate(model=network(), clients=signed, loss=margin, **PLAIN)
    assert_same_state(result.model, reference(network(), signed, loss=margin))
    assert given(CLIENTS, loss="squared").description.outputs == 1
    assert given([(X, Y.float())], loss="cross-entropy").description.classes == ("0", "1", "2")


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int16, np.uint32, np.float16, np.float64])
def test_built_in_models_take_any_type_of_number(dtype):
    whole = (X > 0).numpy()
    runs = [
        fedopt.simulate(clients=[(whole.astype(kind), Y)], model="linear", **PLAIN) for kind in (dtype, "f4")
    ]
    assert runs[0].history[-1]["train_loss"] == pytest.approx(runs[1].history[-1]["train_loss"])


@pytest.mark.parametrize("form", ["arrays", "TensorDataset", "Dataset"])
def test_one_data_set_is_partitioned(form):
    data = FORMS[form](X.repeat(4, 1), Y.repeat(4))
    partition = {"name": "classes", "clients": 3, "per_client": 1}
    dealt = load(data=data, partition=partition)
    shares = [everything(dealt.train.examples, dealt.train.share(client)) for client in range(3)]
    assert sorted(share.targets.unique().item() for share in shares) == [0, 1, 2]
    assert (
        "test_accuracy" in fedopt.simulate(data=data, test=(X, Y), partition=partition, rounds=1).history[0]
    )


@pytest.mark.parametrize(
    ("clients", "message"),
    [
        ((X, Y), "`data=`"),
        (TensorDataset(X, Y), "`data=`"),
        ([], "expected a list"),
        ([([], [])], "no client has any"),
        ([(X, Y), (X, Y[:4])], r"client 1.*\[9, 4\]"),
        ([(X, Y), (X, Y.float())], "client 1 has float targets.*client 0 has integer labels"),
        ([(X, Y), (X[:, None], Y)], "client 1.*axes"),
        ([(X, Y), (X[:, :4], Y)], r"client 1.*\[4\].*\[6\]"),
        ([(X, None)], "no targets"),
        ([(X, X, Y)], "tuple or dict"),
        ([(X, ["a", None] + ["b"] * 7)], "example 1 has no label"),
        ([(X, Y * 40_000)], "regression"),
        ([([[1, 2], [3]], [0, 1])], "differ in shape"),
        ([(pd.DataFrame({"sex": ["f", "m"]}), [0, 1])], "column 'sex'"),
        ([Items(lambda row: 1 / 0, 3)], "client 0.*ZeroDivisionError"),
        ([Items(lambda row: (object(), 1), 3)], "transform"),
    ],
)
def test_mistakes_are_named(clients, message):
    with pytest.raises(fedopt.InputError, match=message):
        fedopt.simulate(clients=clients, rounds=1)


def test_a_frames_columns_are_matched_by_name_in_prediction(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 3)), columns=["age", "dose", 7])
    fedopt.simulate(data=(frame, frame.age > 0), model="linear", rounds=1, out=tmp_path)
    expected = fedopt.predict(tmp_path, frame.to_numpy())
    for given in (frame[[7, "dose", "age"]], pd.DataFrame(frame.to_numpy()), sparse.csr_array(frame)):
        pd.testing.assert_frame_equal(fedopt.predict(tmp_path, given), expected)
    with pytest.raises(InputError, match=r"columns differ .* \['dose', 'mass'\]"):
        fedopt.predict(tmp_path, frame.rename(columns={"dose": "mass"}))
