"""A study that does not train: one request, and one answer from each site."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

from fedopt.core.messages import Tensors


@dataclass(frozen=True)
class Query:
    kind: Literal["describe", "evaluate"]
    request: dict[str, Any] = field(default_factory=dict)  # JSON values
    tensors: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class QueryAnswer:
    content: dict[str, Any] = field(default_factory=dict)  # JSON values
    tensors: Tensors = field(default_factory=dict)
