"""The contract of a transform."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from fedopt.messages import Field, Task, Tensors

if TYPE_CHECKING:
    from fedopt.local.work import LocalWork


class Transform(Protocol):
    def fields(self, fields: dict[str, Field]) -> dict[str, Field]:
        """What an upload of `fields` looks like once encoded."""

    def encode(self, tensors: Tensors, work: LocalWork) -> Tensors:
        """On a stack of clients. What must outlive the round goes into `work.memory`."""

    def decode(self, tensors: Tensors, fields: dict[str, Field], task: Task) -> Tensors:
        """On the server, back to `fields`. Raises ValueError for content that no client could have sent."""
