"""Graph classification and node classification with PyTorch Geometric, on generated graphs.

Usage: python examples/graphs/train.py [ROUNDS]
"""

import sys

import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric import seed_everything
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCN, GIN, global_mean_pool
from torch_geometric.utils import (
    barabasi_albert_graph,
    degree,
    erdos_renyi_graph,
    stochastic_blockmodel_graph,
)

import fedopt

DEGREES = 10
CLIENT = {"batch_size": 16, "optimizer": {"name": "adam", "lr": 0.01}}


def network(nodes: int, has_hubs: bool) -> Data:
    """Both kinds have about four edges a node, so only their structure tells them apart."""
    edges = barabasi_albert_graph(nodes, 2) if has_hubs else erdos_renyi_graph(nodes, 3.7 / nodes)
    degrees = degree(edges[0], nodes, torch.long).clamp(max=DEGREES - 1)
    return Data(F.one_hot(degrees, DEGREES).float(), edges, y=torch.tensor([int(has_hubs)]))


class GraphClassifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body, self.head = GIN(DEGREES, 16, num_layers=2), nn.Linear(16, 2)

    def forward(self, data: Data) -> torch.Tensor:
        return self.head(global_mean_pool(self.body(data.x, data.edge_index), data.batch))


def classify_graphs(rounds: int) -> float:
    """Each lab has graphs of another size, and the server tests on a size that none of them has."""

    def loader(nodes: int) -> DataLoader:
        return DataLoader([network(nodes, number % 2 == 0) for number in range(48)])

    labs = {"small": loader(30), "medium": loader(45), "large": loader(60)}
    result = fedopt.simulate(
        model=GraphClassifier(),
        clients=labs,
        test=loader(50),
        algorithm="fedavg",
        client=CLIENT,
        rounds=rounds,
    )
    return result.history[-1]["test_accuracy"]


def communities(sizes: list[int]) -> Data:
    """A node's features hint at its community, and most of its neighbours are in the same one."""
    labels = torch.arange(3).repeat_interleave(torch.tensor(sizes))
    known = torch.rand(len(labels)) < 0.3
    edges = stochastic_blockmodel_graph(sizes, 0.005 + 0.15 * torch.eye(3))
    features = F.one_hot(labels, 8) + torch.randn(len(labels), 8)
    return Data(features, edges, y=labels, train_mask=known, test_mask=~known)


def classify_nodes(rounds: int) -> float:
    """Each client has one graph. It trains on the nodes of `train_mask`, and tests on `test_mask`'s."""
    graphs = [communities(sizes) for sizes in ([80, 40, 40], [40, 80, 40], [40, 40, 80])]
    model, client = GCN(8, 16, num_layers=2, out_channels=3), {**CLIENT, "epochs": 3}
    result = fedopt.simulate(
        model=model, clients=graphs, local_test=graphs, algorithm="fedavg", client=client, rounds=rounds
    )
    return result.history[-1]["test_accuracy"]


if __name__ == "__main__":
    seed_everything(0)
    count = int(sys.argv[1]) if len(sys.argv) > 1 else 30
    print(f"graph classification: test accuracy {classify_graphs(count):.3f}")
    print(f"node classification: test accuracy {classify_nodes(count):.3f}")
