"""Normalisation layers that never leave the client."""

from collections.abc import Collection

from torch import nn

from fedopt.algorithms.base import Algorithm
from fedopt.core.errors import SettingsError
from fedopt.core.layout import Layout
from fedopt.core.torch_internals import NormBase

NORMS = (NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


class FedBN(Algorithm, name="fedbn"):
    """FedAvg in which each client keeps its own normalisation layers (Li et al. 2021).

    A client is evaluated with its own. The server's model is that of a newcomer: the initial scales and
    shifts, with BatchNorm's statistics fitted to the inputs that the server holds.
    """

    def personal(self, layout: Layout) -> Collection[str]:
        names = {name for name, kind in layout.layers.items() if issubclass(kind, NORMS)}
        if not names:
            raise SettingsError(
                "algorithm: fedbn keeps normalisation layers on the clients, and this model has none that "
                "train. Use fedavg, or a model with them, such as model.norm=batch."
            )
        if all(slot.name in names for slot in layout.parameters):
            raise SettingsError("algorithm: only normalisation layers train, so fedbn would share nothing")
        return names
