"""Whatever a plain torch loop can train, trains to the same weights."""

import copy
import itertools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import fedopt
from fedopt.data.reading import loaders
from tests.data.helpers import load
from tests.support import assert_same_state, random_clients

CLIENT = {"batch_size": 3, "shuffle": False, "optimizer": {"name": "sgd", "lr": 0.1}}
PLAIN = {"algorithm": "fedavg", "rounds": 2, "client": CLIENT}


def plain_loop(model, loaders, loss_of):
    """Two rounds of FedAvg over the user's own loaders."""
    model, sizes = copy.deepcopy(model), [len(loader.dataset) for loader in loaders]
    for _ in range(2):
        states = []
        for loader in loaders:
            local = copy.deepcopy(model)
            optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
            for batch in loader:
                optimizer.zero_grad()
                loss_of(local, batch).backward()
                optimizer.step()
            states.append(local.state_dict())
        weighted = list(zip(states, sizes, strict=True))
        model.load_state_dict({k: sum(own[k] * n for own, n in weighted) / sum(sizes) for k in states[0]})
    return model


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


class Detector(nn.Module):
    """Called as torchvision's are."""

    def __init__(self):
        super().__init__()
        self.features, self.head = nn.Conv2d(3, 4, 3).double(), nn.Linear(4, 7).double()

    def forward(self, images, targets=None):
        found = [self.head(self.features(image).mean((1, 2))) for image in images]
        if not self.training:
            return [{"boxes": own[None, :4], "scores": own[4:].softmax(0)} for own in found]
        pairs = list(zip(found, targets, strict=True))
        return {
            "loss_box": sum((own[:4] - wanted["boxes"]).square().sum() for own, wanted in pairs) / len(pairs),
            "loss_class": -sum(own[4:].log_softmax(0)[wanted["labels"]].sum() for own, wanted in pairs)
            / len(pairs),
        }


def scenes(count):
    return [
        (
            torch.rand(3, 5 + n, 6).double(),
            {"boxes": torch.rand(n % 3, 4).double(), "labels": torch.arange(n % 3), "id": n},
        )
        for n in range(count)
    ]


@pytest.mark.parametrize("collate", [lambda items: tuple(zip(*items, strict=True)), list])
@pytest.mark.parametrize("loss", [None, "model"])
def test_a_detector_trains_on_lists_and_is_tested_on_its_losses(collate, loss):
    def total(model, items):
        return sum(model(*zip(*items, strict=True)).values())

    model, (*data, test) = Detector(), [scenes(count) for count in (7, 2, 4)]
    clients = [DataLoader(own, collate_fn=collate) for own in data]
    result = fedopt.simulate(
        model=model, clients=clients, test=DataLoader(test, collate_fn=collate), loss=loss, **PLAIN
    )
    expected = plain_loop(model, [DataLoader(own, 3, collate_fn=list) for own in data], total)
    assert_same_state(result.model, expected)
    assert result.history[-1]["test_loss"] == pytest.approx(total(expected, test).item())


@dataclass
class Padded:
    ids: torch.Tensor
    longest: int
    labels: torch.Tensor


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.words, self.cell, self.read = nn.Embedding(9, 3).double(), nn.GRU(3, 3).double(), read

    def forward(self, batch):
        return self.read(self, batch)


def packed_state(net, packed):
    return net.cell(packed._replace(data=net.words(packed.data)))[1][0]


def bags(texts):
    lengths = torch.tensor([0, *map(len, texts[:-1])])
    return torch.cat(texts), lengths.cumsum(0)


def counts(texts):
    return torch.stack([text.bincount(minlength=9) for text in texts]).double()


FORMS = {
    "sequence first": (rnn.pad_sequence, lambda net, ids: net.cell(net.words(ids))[1][0]),
    "packed": (lambda texts: rnn.pack_sequence(texts, enforce_sorted=False), packed_state),
    "offsets": (bags, lambda net, bag: F.embedding_bag(bag[0], net.words.weight, bag[1])),
    "list": (list, lambda net, texts: torch.stack([net.words(text).sum(0) for text in texts])),
    "sparse": (lambda texts: counts(texts).to_sparse(), lambda net, x: x @ net.words.weight),
    "number": (
        lambda texts: (counts(texts), max(map(len, texts))),
        lambda net, pair: pair[0] @ net.words.weight / pair[1],
    ),
    "text": (
        lambda texts: ["".join(map(str, text.tolist())) for text in texts],
        lambda net, texts: torch.stack(
            [net.words(torch.tensor(list(map(int, text)))).sum(0) for text in texts]
        ),
    ),
}


def sentences(count):
    return [(torch.randint(9, (1 + n % 5,)), n % 3) for n in range(count)]


@pytest.mark.parametrize("form", FORMS)
def test_batches_without_a_row_for_each_example(form):
    def collate(items):
        texts, labels = zip(*items, strict=True)
        return FORMS[form][0](list(texts)), torch.tensor(labels)

    model, clients = (
        Reader(FORMS[form][1]),
        [DataLoader(sentences(n), 3, collate_fn=collate) for n in (7, 7, 2)],
    )
    result = fedopt.simulate(model=model, clients=clients, test=clients[0], **PLAIN)
    assert_same_state(result.model, expected := plain_loop(model, clients, classify))
    assert result.history[-1]["test_loss"] == pytest.approx(
        classify(expected, collate(clients[0].dataset)).item()
    )


def test_a_batch_of_the_users_own_class():
    def collate(items):
        ids = rnn.pad_sequence([text for text, _ in items], batch_first=True)
        return Padded(ids, ids.shape[1], torch.tensor([label for _, label in items]))

    model = Reader(lambda net, batch: net.words(batch.ids).sum(1) / batch.longest)
    clients = [DataLoader(sentences(n), 3, collate_fn=collate) for n in (7, 4)]
    expected = plain_loop(model, clients, lambda net, batch: F.cross_entropy(net(batch), batch.labels))
    assert_same_state(fedopt.simulate(model=model, clients=clients, **PLAIN).model, expected)


class Stream(torch_data.IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


@pytest.mark.parametrize(
    "form",
    [
        Stream,
        lambda data: DataLoader(Stream(data), 5),
        lambda data: DataLoader(list(DataLoader(data, 2)), None),
        lambda data: iter(DataLoader(data, 2)),
        lambda data: DataLoader(data, None, sampler=torch_data.BatchSampler(range(len(data)), 2, False)),
        lambda data: DataLoader(data, batch_sampler=[[n] for n in range(len(data))]),
        lambda data: DataLoader(data + data, sampler=range(len(data))),
    ],
)
def test_streams_ready_batches_and_fixed_samplers(form):
    model, data = nn.Linear(6, 3).double(), [TensorDataset(*own) for own in random_clients([7, 4])]
    expected = plain_loop(model, [DataLoader(own, 3) for own in data], classify)
    assert_same_state(fedopt.simulate(model=model, clients=list(map(form, data)), **PLAIN).model, expected)


def test_an_endless_stream_is_refused(monkeypatch):
    monkeypatch.setattr(loaders, "MOST_STREAMED_ITEMS", 100)
    with pytest.raises(fedopt.InputError, match=r"client 0.*beyond the limit"):
        fedopt.simulate(clients=[Stream(itertools.repeat((torch.zeros(2), 0)))])


NUMBERS = TensorDataset(torch.arange(400.0)[:, None], (torch.arange(400) < 40).long())
BALANCED = torch.where(torch.arange(400) < 40, 9.0, 1.0)


class Pairs(torch_data.Sampler):
    """Batches of a rare and a common example, from the first 100 only."""

    def __init__(self):
        self.rng = np.random.default_rng()

    def __iter__(self):
        return ([self.rng.integers(40), self.rng.integers(40, 100)] for _ in range(20))


def seen_in_training(**settings):
    seen = []

    class Record(fedopt.Algorithm, name="record"):
        def client_train(self, model, batches, context):
            epoch = [int(row) for inputs, _ in batches for row in inputs]
            seen.extend(epoch if len(epoch) > 3 else [])  # not the trial's
            return 0.0

    fedopt.simulate(
        algorithm="record", model="linear", rounds=2, client={"batch_size": 2, "epochs": 2}, **settings
    )
    return np.array(seen)


@pytest.mark.parametrize(
    "sampling",
    [
        {"sampler": WeightedRandomSampler(BALANCED, 400)},
        {"sampler": WeightedRandomSampler(BALANCED, 4, replacement=False, generator=torch.Generator())},
        {"batch_sampler": Pairs()},
    ],
)
def test_a_sampler_chooses_the_examples_but_never_a_held_out_one(sampling):
    settings = {"clients": [DataLoader(NUMBERS, **sampling)], "partition": {"local_test": 0.25}}
    seen = seen_in_training(**settings)
    assert abs((seen < 40).mean() - 0.5) < 0.06 and np.array_equal(seen, seen_in_training(**settings))
    assert len({tuple(epoch) for epoch in np.split(seen, 4)}) == 4
    dealt = load(data={"name": "python", "clients": settings["clients"]}, partition=settings["partition"])
    tested = dealt.local_test.examples.take(torch.from_numpy(dealt.local_test.order)).inputs.flatten()
    assert not np.isin(tested, seen).any() and (tested.max() < 100) == ("batch_sampler" in sampling)


def test_a_batch_samplers_batches_stay_together():
    seen = seen_in_training(clients=[DataLoader(NUMBERS, batch_sampler=Pairs())])
    assert (seen[::2] < 40).all() and (seen[1::2] >= 40).all()


def test_weights_follow_their_examples_through_a_partition_and_on_every_path():
    loader = DataLoader(NUMBERS, sampler=WeightedRandomSampler(BALANCED, 400))
    data = {"data": {"name": "python", "pooled": loader, "validation": 0.2}, "partition": {"clients": 3}}
    assert abs((seen_in_training(**data) < 40).mean() - 0.5) < 0.06
    assert abs((seen_in_training(clients=[loader] * 2, partition="iid") < 40).mean() - 0.5) < 0.06
    model = {"name": "linear", "dtype": "float64"}
    stacked, plain = (
        fedopt.simulate(data=loader, model=model, stack=own, **PLAIN).model for own in (True, False)
    )
    assert_same_state(stacked, plain, 1e-7)


@pytest.mark.parametrize("form", ["packed", "padded"])
def test_pooled_clients_share_batches_through_their_collate_function(form):
    join, read = FORMS.get(form) or (
        lambda texts: rnn.pad_sequence(texts, True),
        lambda net, ids: net.words(ids).sum(1),
    )

    def collate(items):
        return join([text for text, _ in items]), torch.tensor([label for _, label in items])

    model, items = Reader(read), sentences(11)
    clients = [DataLoader(own, collate_fn=collate) for own in (items[:7], items[7:])]
    result = fedopt.simulate(model=model, clients=clients, **{**PLAIN, "algorithm": "pooled"})
    assert_same_state(result.model, plain_loop(model, [DataLoader(items, 3, collate_fn=collate)], classify))
