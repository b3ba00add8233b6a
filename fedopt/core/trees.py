"""The objects of one type in a call's nested arguments."""

from collections.abc import Callable
from typing import Any

import torch


def substitute(tree: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if type(tree) is dict:
        return {key: substitute(item, kind, change) for key, item in tree.items()}
    if isinstance(tree, tuple | list) and not isinstance(tree, torch.Size):
        items = [substitute(item, kind, change) for item in tree]
        return tuple(items) if isinstance(tree, tuple) else items
    if isinstance(tree, slice):
        return slice(*substitute((tree.start, tree.stop, tree.step), kind, change))
    return tree


def leaves(tree: Any, kind: type) -> list[Any]:
    found: list[Any] = []
    substitute(tree, kind, found.append)
    return found
