"""What clients remember from round to round, such as control variates and error feedback."""

from collections.abc import Collection, Sequence

import torch

from fedopt.messages import Tensors


class ClientMemory:
    """New values are staged, and replace the old only for clients whose update the server accepted."""

    def __init__(self) -> None:
        self._kept: dict[int, Tensors] = {}
        self._staged: dict[int, Tensors] = {}

    def read(self, clients: Sequence[int]) -> Tensors:
        """A row for each client: zeros for newcomers, and nothing at all if every one is new."""
        known = [self._kept.get(client) for client in clients]
        model = next(filter(None, known), {})
        return {
            name: torch.stack([own[name] if own else torch.zeros_like(like) for own in known])
            for name, like in model.items()
        }

    def stage(self, clients: Sequence[int], memory: Tensors) -> None:
        if memory:
            for row, client in enumerate(clients):
                self._staged[client] = {name: rows[row].to("cpu", copy=True) for name, rows in memory.items()}

    def commit(self, accepted: Collection[int]) -> None:
        self._kept.update((client, self._staged[client]) for client in accepted if client in self._staged)
        self._staged.clear()

    def state(self) -> Tensors:
        return {
            f"{client}/{name}": value for client, own in self._kept.items() for name, value in own.items()
        }

    def restore(self, state: Tensors) -> None:
        for key, value in state.items():
            client, _, name = key.partition("/")
            self._kept.setdefault(int(client), {})[name] = value
