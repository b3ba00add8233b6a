"""The contract of a tracker."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedopt.core.parts import Part

Callback = Callable[[Mapping[str, Any]], object]


class Tracker(Part, kind="tracker"):
    def open(self, folder: Path | None, first_round: int) -> AbstractContextManager[Callback]:
        """A function to call with each row of the history, for as long as the run lasts."""
        raise NotImplementedError
