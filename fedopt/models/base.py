"""The contract of a model, and how any module is called and copied."""

import copy
from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor, nn

from fedopt.data.description import Description
from fedopt.parts import Part


class Model(Part, kind="model", default="mlp"):
    def build(self, description: Description) -> nn.Module:
        """A new module. The global generators are seeded for the call."""
        raise NotImplementedError

    @classmethod
    def expand(cls, given: Any) -> Any:
        return {"name": "python", "module": given} if isinstance(given, nn.Module) else given


class PythonModel(Model, name="python"):
    """Your own nn.Module."""

    module: Any = Field(exclude=True)

    def build(self, description: Description) -> nn.Module:
        return clone(self.module)


def call(model: Any, inputs: Any) -> Any:
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)


def clone(model: nn.Module, share_frozen: bool = False) -> nn.Module:
    memo: dict[int, Any] = {id(p): p for p in model.parameters() if share_frozen and not p.requires_grad}
    for module in model.modules():
        # Hooks such as weight_norm's leave computed tensors on a module, which deepcopy refuses.
        computed = [
            value for value in vars(module).values() if isinstance(value, Tensor) and not value.is_leaf
        ]
        memo.update((id(tensor), tensor.detach().clone()) for tensor in computed)
    return copy.deepcopy(model, memo)
