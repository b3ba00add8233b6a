"""The contract of a tracker."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fedopt.core.parts import Part

Callback = Callable[[Mapping[str, Any]], object]


class Tracker(Part, kind="tracker"):
    def open(self, folder: Path | None, first_round: int) -> AbstractContextManager[Callback]:
        """A context that lasts as long as the run, and gives a function to call with each round's row.

        Args:
            folder: the run folder, if there is one.
            first_round: the first round that will be reported, which is above 1 in a resumed run.
        """
        raise NotImplementedError
