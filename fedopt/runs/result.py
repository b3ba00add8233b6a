"""What a run gives back in Python."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from fedopt.config.schema import Config
from fedopt.core.errors import InputError
from fedopt.core.run_files import CLIENTS, read_rows
from fedopt.data.description import Description
from fedopt.engine.client_figures import ClientFigures

if TYPE_CHECKING:
    import pandas as pd

SPLITS = ("test", "validation", "unseen")


@dataclass
class ClientRecords:
    """Each client's figures by round. Those up to the round `resumed` are in the run's `folder`."""

    folder: Path | None = None
    resumed: int = 0
    rounds: list[tuple[int, dict[str, ClientFigures]]] = field(default_factory=list)

    def add(self, round: int, figures: dict[str, ClientFigures]) -> None:
        if figures:
            self.rounds.append((round, figures))

    def copy(self) -> ClientRecords:
        return replace(self, rounds=list(self.rounds))

    def frame(self) -> pd.DataFrame:
        import pandas as pd

        parts: dict[str, dict[int, pd.DataFrame]] = {}
        for round, split, own in self._parts():
            parts.setdefault(split, {})[round] = own
        if not parts:
            return pd.DataFrame(columns=["round", "client"])
        splits = [
            pd.concat(own, names=["round", "client"]).add_prefix(f"{split}_") for split, own in parts.items()
        ]
        return pd.concat(splits, axis=1).reset_index().sort_values("round", kind="stable", ignore_index=True)

    def _parts(self) -> Iterator[tuple[int, str, pd.DataFrame]]:
        import pandas as pd

        for row in read_rows(self.folder / CLIENTS)[: self.resumed] if self.folder and self.resumed else ():
            for split in filter(row.get, SPLITS):
                yield row["round"], split, pd.DataFrame(list(row[split].values()), list(row[split]))
        for round, figures in self.rounds:
            for split, own in figures.items():
                yield round, split, pd.DataFrame(own.columns, list(own.names)).dropna(axis=1, how="all")


@dataclass(frozen=True)
class Result:
    model: nn.Module  # the server's, in evaluation mode
    history: list[dict[str, Any]]  # the rows of metrics.jsonl
    config: Config
    description: Description
    folder: Path | None
    initial: dict[str, Any] | None = None  # the figures before round 1, as a row with round 0
    tables: dict[str, pd.DataFrame] = field(default_factory=dict, compare=False)  # the method's, by name
    _records: ClientRecords = field(default_factory=ClientRecords, repr=False, compare=False)
    _client_models: Callable[[str], nn.Module] | None = field(default=None, repr=False, compare=False)

    @property
    def coefficients(self) -> pd.DataFrame | None:
        """With their standard errors, under a method that gives them."""
        return self.tables.get("coefficients")

    @cached_property
    def clients(self) -> pd.DataFrame:
        """A row for each client and evaluated round: `round`, `client`, `test_loss` and so on.

        Columns that begin with `validation_` or `unseen_` are of those examples. A private run has no rows.
        """
        return self._records.frame()

    def client_model(self, name: str | int) -> nn.Module:
        """A copy of the model that a client is tested with, in evaluation mode.

        It has the client's personal tensors, is the client's own where the method keeps one, and is
        fine-tuned if `finetune` is set.

        Args:
            name: the client's name, which for a list of clients is its index.
        """
        # A method that moves the examples may have other clients than the data had.
        if self._client_models and (self.config.personalised or not self.config.algorithm.hook("arrange")):
            return self._client_models(str(name))
        if not self.config.personalised:
            return copy.deepcopy(self.model)
        if self.config.hides_clients:
            raise InputError(
                "client_model: privacy does not cover a model that a client has tuned on its data"
            )
        raise InputError(
            "client_model: this result does not hold the clients' models. A site gets its own with `fedopt "
            "client --save`. For a simulation's pickled result, call `simulate` again with resume=True."
        )

    def __getstate__(self) -> dict[str, Any]:
        """The clients' state may lie in open files, so it stays in this process."""
        return vars(self) | {"_client_models": None}
