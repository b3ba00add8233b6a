"""The baseline without collaboration."""

from collections.abc import Collection

from fedopt.algorithms.base import Algorithm
from fedopt.core.layout import Layout


class Local(Algorithm, name="local", replaceable=True):
    """Each client trains a model of its own on its own examples, and shares none of it."""

    def personal(self, layout: Layout) -> Collection[str]:
        return layout.layers.keys()
