"""PyTorch Geometric's graphs and loaders."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import fedopt
from tests.data.test_loaders import PLAIN, plain_loop
from tests.support import assert_same_state

pyg = pytest.importorskip("torch_geometric")


def graph(nodes, labels):
    x = torch.randn(nodes, 4, dtype=torch.float64)
    return pyg.data.Data(x, torch.randint(nodes, (2, 2 * nodes)), y=torch.randint(3, (labels,)))


def masked(nodes):
    whole = graph(nodes, nodes)
    whole.train_mask, whole.test_mask = torch.arange(nodes) % 3 == 0, torch.arange(nodes) % 3 == 1
    return whole


class Molecules(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = pyg.nn.GCNConv(4, 3).double()

    def forward(self, data):
        return pyg.nn.global_mean_pool(self.conv(data.x, data.edge_index), data.batch)


class ByName(Molecules):
    def forward(self, x, edge_index, batch=None):
        return pyg.nn.global_mean_pool(self.conv(x, edge_index), batch)


@pytest.mark.parametrize(("model", "form"), [(Molecules, pyg.loader.DataLoader), (ByName, list)])
def test_graphs_are_classified_as_in_a_plain_loop(model, form, tmp_path):
    def loss(net, batch):
        return F.cross_entropy(Molecules.forward(net, batch), batch.y)

    model, (*data, test) = model(), [[graph(3 + n, 1) for n in range(count)] for count in (7, 4, 20)]
    settings = {
        "model": model,
        "clients": list(map(form, data)),
        "test": form(test),
        "out": tmp_path,
        **PLAIN,
    }
    fedopt.simulate(**settings | {"rounds": 1})
    result = fedopt.simulate(**settings, resume=True)
    assert_same_state(
        result.model, expected := plain_loop(model, [pyg.loader.DataLoader(own, 3) for own in data], loss)
    )
    whole = pyg.data.Batch.from_data_list(test)
    assert result.history[-1]["test_loss"] == pytest.approx(loss(expected, whole).item())
    assert (
        fedopt.predict(result, form(test))["prediction"].tolist()
        == Molecules.forward(expected, whole).argmax(1).tolist()
    )
    test[0].x += 1
    with pytest.raises(fedopt.InputError, match="other data"):
        fedopt.simulate(**settings, resume=True)


def test_one_set_of_graphs_is_partitioned_by_label():
    partition = {"name": "classes", "clients": 3, "per_client": 1, "local_test": 0.3}
    data = pyg.loader.DataLoader([graph(4, 1) for _ in range(40)])
    assert (
        "test_accuracy"
        in fedopt.simulate(data=data, model=Molecules(), partition=partition, rounds=1).history[0]
    )


def test_nodes_train_by_the_train_mask_and_are_tested_by_the_test_mask():
    def loss(net, data):
        return F.cross_entropy(net(data.x, data.edge_index)[data.train_mask], data.y[data.train_mask])

    model, graphs = pyg.nn.GCN(4, 5, 2, 3).double(), [masked(30), masked(18)]
    result = fedopt.simulate(model=model, clients=graphs, local_test=graphs, **PLAIN)
    expected = plain_loop(model, [DataLoader([own], collate_fn=lambda own: own[0]) for own in graphs], loss)
    assert_same_state(result.model, expected)
    right = torch.cat([(expected(own.x, own.edge_index).argmax(1) == own.y)[own.test_mask] for own in graphs])
    assert result.history[-1]["test_accuracy"] == pytest.approx(right.double().mean().item())
    graphs[0].test_mask[0] = True
    with pytest.raises(fedopt.InputError, match="client 0: a node is in both"):
        fedopt.simulate(model=model, clients=graphs)


class Neighbours(pyg.sampler.BaseSampler):
    """Stands in for NeighborLoader's, which needs a compiled extension. It takes the whole graph."""

    def __init__(self, data):
        self.data = data

    sample_from_edges = None

    def sample_from_nodes(self, index):
        rest = torch.arange(self.data.num_nodes)
        nodes = torch.cat([index.node, rest[~torch.isin(rest, index.node)]])
        place = torch.zeros_like(rest).index_put((nodes,), torch.arange(len(nodes)))
        edges = torch.arange(self.data.num_edges)
        return pyg.sampler.SamplerOutput(
            nodes, *place[self.data.edge_index], edges, metadata=(index.input_id, None)
        )


@pytest.mark.parametrize("per_worker", [True, False])
def test_a_node_loader_trains_on_its_input_nodes_only(per_worker):
    def loss(net, data):
        return F.cross_entropy(net(data.x, data.edge_index)[: data.batch_size], data.y[: data.batch_size])

    model, whole = pyg.nn.GraphSAGE(4, 5, 2, 3).double(), masked(21)
    settings = {"input_nodes": whole.train_mask, "batch_size": 3, "filter_per_worker": per_worker}
    loader = pyg.loader.NodeLoader(whole, Neighbours(whole), **settings)
    assert_same_state(
        fedopt.simulate(model=model, clients=[loader], **PLAIN).model, plain_loop(model, [loader], loss)
    )


def test_links_of_a_graph_with_several_kinds_of_node():
    class Links(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Linear(4, 2).double()

        def forward(self, data):
            users, films = data["user", "film"].edge_label_index
            return (self.embed(data["user"].x)[users] * self.embed(data["film"].x)[films]).sum(1)

    def loss(net, data):
        return F.binary_cross_entropy_with_logits(net(data), data["user", "film"].edge_label)

    data = pyg.data.HeteroData(user={"x": torch.randn(5, 4).double()}, film={"x": torch.randn(6, 4).double()})
    links = data["user", "likes", "film"]
    links.edge_index = links.edge_label_index = torch.randint(5, (2, 9))
    links.edge_label = (torch.arange(9) % 2).double()
    model, loader = Links(), pyg.loader.DataLoader([data])
    result = fedopt.simulate(model=model, clients=[loader], loss="logistic", **PLAIN)
    assert_same_state(result.model, plain_loop(model, [loader], loss))


def test_the_example_learns_both_tasks(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["train.py", "10"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/graphs/train.py"), run_name="__main__")
    accuracies = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(accuracies) == 2 and min(accuracies) > 0.8
