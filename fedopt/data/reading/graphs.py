"""The labels in a batch of PyTorch Geometric's graphs."""

import copy
from typing import Any

import torch
from torch import Tensor

from fedopt.core.errors import InputError
from fedopt.data.examples import IGNORED, Sample


def collate_graphs(graphs: list[Any]) -> Any:
    from torch_geometric.data import Batch

    return Batch.from_data_list(graphs)


def labelled_graph(graph: Any, testing: bool, own_loss: bool) -> Sample:
    """The graph and its `edge_label` or `y`. Nodes that do not count have no label, in either."""
    for key in ("edge_label", "y"):
        holders = [place for place, store in enumerate(graph.stores) if isinstance(store.get(key), Tensor)]
        holders = [place for place in holders if "input_id" in graph.stores[place]] or holders
        if holders:
            break
    if len(holders) != 1:  # with labels for several types of node, the model or the loss must choose
        return Sample(graph, None)
    labels = graph.stores[holders[0]][key]
    if key != "y" or (counted := _counted(graph.stores[holders[0]], testing)) is None:
        return Sample(graph, labels)
    if labels.is_floating_point() and not own_loss:
        raise InputError(
            "only some of its nodes count, and float labels cannot be left out. Give class labels as "
            "integers, or let the model compute the loss, with loss=model."
        )
    if not labels.is_floating_point():
        graph = copy.copy(graph)
        labels = labels.long().masked_fill(~counted.view(-1, *[1] * (labels.ndim - 1)), IGNORED)
        graph.stores[holders[0]][key] = labels
    return Sample(graph, labels)


def _counted(store: Any, testing: bool) -> Tensor | None:
    """A mask of the nodes whose labels count, unless all do."""
    nodes = len(store["y"])
    if "input_id" in store and "batch_size" in store:  # sampled neighbours follow the batch's own nodes
        return torch.arange(nodes) < store["batch_size"]
    train, test = store.get("train_mask"), store.get("test_mask")
    for mask in (train, test):
        if mask is not None and (mask.shape != (nodes,) or mask.dtype != torch.bool):
            raise InputError("train_mask and test_mask must each have one bool for each label in `y`")
    wanted, other = (test, train) if testing else (train, test)
    counted = wanted if wanted is not None or other is None else ~other
    if train is not None and test is not None and (train & test).any():
        raise InputError("a node is in both train_mask and test_mask, which would inflate the test figures")
    return None if counted is None or counted.all() else counted
