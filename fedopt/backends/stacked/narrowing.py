"""Skips the positions of a sequence that nothing reads.

A classifier often reads one position, as in `states[:, 0]`. The position-wise layers just before that index
then need to compute only that position.
"""

from collections import Counter
from dataclasses import replace

import torch

from fedopt.backends.stacked.graph import Graph, Node, Value
from fedopt.backends.stacked.operations import views
from fedopt.core.trees import substitute

_POSITIONWISE = {"linear", "layer_norm", "dropout", "relu", "gelu", "silu", "tanh", "sigmoid", "add"}


def narrow_to_the_position_read(graph: Graph) -> None:
    for pick in reversed(graph.nodes):
        if pick.name == views.PARTS and len(pick.outputs) == 1:
            *before, position = index = pick.args[1][0] or (None,)
            whole = all(part == slice(None) for part in before)
            if whole and type(position) is int and len(index) < len(pick.inputs[0].shape):
                _narrow(graph, pick, len(before), position)
                return


def _positionwise_inputs(node: Node) -> list[Value]:
    """The inputs that a position-wise call reads position by position. Empty for any other call."""
    if node.name not in _POSITIONWISE or len(node.outputs) != 1 or node.args[:1] != tuple(node.inputs[:1]):
        return []
    if node.name == "add":
        return node.inputs if all(value.shape == node.outputs[0].shape for value in node.inputs) else []
    if node.name == "layer_norm" and len(node.bind("input", "normalized_shape")[1]) > 1:
        return []
    first, *others = node.inputs
    flat = node.name != "linear" or (len(others[0].shape) == 2 and all(len(v.shape) == 1 for v in others[1:]))
    return [first] if flat and first not in others else []


def _narrow(graph: Graph, pick: Node, axis: int, position: int) -> None:
    """Rewrite each position-wise call whose result leads only to `pick`, the call that indexes."""
    uses, wanted, chosen = graph.uses(), Counter(pick.inputs), set()
    for node in reversed(graph.nodes):
        if (read := _positionwise_inputs(node)) and wanted[node.outputs[0]] == uses[node.outputs[0]]:
            chosen.add(id(node))
            wanted.update(read)
    if not chosen:
        return
    position %= pick.inputs[0].shape[axis]
    index = (*[slice(None)] * axis, slice(position, position + 1))
    narrowed: dict[Value, Value] = {}

    def define(whole: Value) -> Value:
        shape = torch.Size(1 if place == axis else size for place, size in enumerate(whole.shape))
        narrowed[whole] = replace(whole, index=len(graph.values), shape=shape, constant=None)
        graph.values.append(narrowed[whole])
        return narrowed[whole]

    nodes = []
    for node in graph.nodes:
        if node is pick:
            node = views.parts(narrowed[pick.inputs[0]], [(*index[:-1], 0)], pick.outputs)
        elif id(node) in chosen:
            read = _positionwise_inputs(node)
            nodes += [views.parts(value, [index], [define(value)]) for value in read if value not in narrowed]
            swapped = {value: narrowed[value] if value in read else value for value in node.inputs}
            args, kwargs = substitute((node.args, node.kwargs), Value, swapped.__getitem__)
            if node.name == "dropout":  # it still draws the whole mask, as torch would
                kwargs["part"] = (node.outputs[0].shape, index)
            node = replace(node, args=args, kwargs=kwargs, outputs=[define(node.outputs[0])])
        nodes.append(node)
    graph.nodes = nodes
