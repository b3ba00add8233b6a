"""Changes to a graph that keep its result and save work."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import torch

from fedopt.stacking import pooled
from fedopt.stacking.graph import Graph, Node


def simplify(graph: Graph) -> None:
    _drop_unused(graph)
    _pool_before_relu(graph)
    _join_first_convolution_and_pooling(graph)


def _drop_unused(graph: Graph) -> None:
    needed, kept = {*graph.results, *graph.updated.values()}, []
    for node in reversed(graph.nodes):
        # Normalisation may update its running statistics without a trace in the graph.
        if node.name in ("batch_norm", "instance_norm") or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    graph.nodes = kept[::-1]


def _pooled_after(graph: Graph, name: str) -> Iterator[tuple[int, Node, Node]]:
    """Each call of this name whose result only the next call reads, a max-pooling. The last comes first."""
    uses = graph.uses()
    for place, (node, pool) in reversed(list(enumerate(pairwise(graph.nodes)))):
        adjacent = (node.name, pool.name) == (name, "max_pool2d") and pool.args[:1] == tuple(node.outputs)
        if adjacent and uses[node.outputs[0]] == 1:
            yield place, node, pool


def _pool_before_relu(graph: Graph) -> None:
    """The two commute, and this order leaves the ReLU a fraction of the work."""
    for place, relu, pool in _pooled_after(graph, "relu"):
        smaller = replace(pool.outputs[0], index=relu.outputs[0].index)
        graph.nodes[place] = replace(pool, args=(relu.inputs[0], *pool.args[1:]), outputs=[smaller])
        graph.nodes[place + 1] = Node("relu", torch.relu, (smaller,), {}, pool.outputs)


def _join_first_convolution_and_pooling(graph: Graph) -> None:
    for place, convolution, pool in _pooled_after(graph, "conv2d"):
        if pooled.suits(convolution, pool):
            graph.nodes[place : place + 2] = [replace(convolution, name=pooled.NAME, outputs=pool.outputs)]
