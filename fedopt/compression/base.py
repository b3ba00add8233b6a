"""The contract of a transform, and of the compressions that are one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from fedopt.core.messages import Field, Task, Tensors
from fedopt.core.parts import Part

if TYPE_CHECKING:
    from fedopt.training.work import LocalWork


class Transform(Protocol):
    def fields(self, fields: dict[str, Field]) -> dict[str, Field]:
        """What an upload of `fields` looks like once encoded."""

    def encode(self, tensors: Tensors, work: LocalWork) -> Tensors:
        """On a stack of clients. What must outlive the round goes into `work.memory`."""

    def decode(self, tensors: Tensors, fields: dict[str, Field], task: Task) -> Tensors:
        """On the server, back to `fields`. Raises ValueError for content that no client could have sent."""


class Compression(Part, kind="compression", default="top-k"):
    """Shrinks `delta`, the change of the parameters. Buffers and the rest travel as they are."""

    def packed(self, delta: Field) -> dict[str, Field]:
        """The tensors that take the place of one client's `delta`."""
        raise NotImplementedError

    def pack(self, rows: Tensor, work: LocalWork) -> Tensors:
        """`rows` may be overwritten. A row that is not finite must stay so when unpacked."""
        raise NotImplementedError

    def unpack(self, packed: Tensors, delta: Field) -> Tensor:
        raise NotImplementedError

    def fields(self, fields: dict[str, Field]) -> dict[str, Field]:
        return {**_without_delta(fields), **self.packed(fields["delta"])}

    def encode(self, tensors: Tensors, work: LocalWork) -> Tensors:
        return {**_without_delta(tensors), **self.pack(tensors["delta"], work)}

    def decode(self, tensors: Tensors, fields: dict[str, Field], task: Task) -> Tensors:
        delta = self.unpack(tensors, fields["delta"])
        return {name: delta if name == "delta" else tensors[name] for name in fields}


def _without_delta(named: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in named.items() if name != "delta"}
