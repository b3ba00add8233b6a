"""The contract of a model, and how any module is called."""

import functools
import inspect
from collections.abc import Mapping
from os import PathLike
from typing import Any, Literal

import torch
from torch import nn

from fedopt.core.parts import Part
from fedopt.data.description import Description


class Model(Part, kind="model", default="mlp"):
    def build(self, description: Description) -> nn.Module:
        """A new module for the data that `description` describes. The global generators are seeded."""
        raise NotImplementedError

    @classmethod
    def expand(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            name = given.get("name")
            if not (isinstance(name, str | PathLike) and (".py:" in str(name) or str(name).endswith(".py"))):
                return given
            return {**given, "name": "file", "function": str(name)}
        return {"name": "python", "module": given} if callable(given) else given


class BuiltIn(Model):
    dtype: Literal["float32", "float64", "bfloat16", "float16"] = "float32"

    def network(self, description: Description) -> nn.Module:
        raise NotImplementedError

    def build(self, description: Description) -> nn.Module:
        return self.network(description).to(getattr(torch, self.dtype))


def call(model: Any, inputs: Any) -> Any:
    """`model` on `inputs`. A dict or tuple is unpacked into arguments, unless `forward` takes just one."""
    if not isinstance(inputs, Mapping | tuple | list):
        return model(inputs)
    kind: type = type(model)
    only = _only_argument(kind)
    if not isinstance(inputs, Mapping):
        return model(inputs) if only and len(inputs) > 1 else model(*inputs)
    if not only or list(inputs) == [only]:
        return model(**inputs)
    return model(*inputs.values()) if len(inputs) == 1 and only != "batch" else model(inputs)


@functools.lru_cache(maxsize=64)
def _only_argument(kind: type) -> str | None:
    forward = inspect.getattr_static(kind, "forward", None)
    if not inspect.isfunction(forward):  # scripted, or no module
        return None
    arguments = list(inspect.signature(forward).parameters.values())[1:]
    single = len(arguments) == 1 and arguments[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD
    return arguments[0].name if single else None
