"""Scalars for TensorBoard."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedopt.errors import SettingsError
from fedopt.trackers.base import Callback, Tracker

if TYPE_CHECKING:
    from fedopt.config.schema import Config

SPLITS = ("train", "test", "validation", "local_test")


class TensorBoard(Tracker, name="tensorboard"):
    """Writes each round's figures as scalars, into tensorboard/ in the run folder."""

    dir: Path | None = None  # in its place; each run folder gets a folder of its own name there

    def check(self, config: Config) -> None:
        if find_spec("tensorboard") is None:
            raise SettingsError(
                "trackers: tensorboard is not installed. In fedopt's checkout: pip install '.[tensorboard]'"
            )

    @contextmanager
    def open(self, folder: Path | None, first_round: int) -> Iterator[Callback]:
        from torch.utils.tensorboard import SummaryWriter

        if self.dir is not None:
            place = self.dir.expanduser() / (folder.resolve().name if folder else "")
        elif folder is not None:
            place = folder / "tensorboard"
        else:
            raise SettingsError("trackers: tensorboard needs a run folder (`out=`) or a `dir` of its own")
        # Rounds after the last checkpoint are played again; `purge_step` hides their first showing.
        with SummaryWriter(str(place), purge_step=first_round, flush_secs=5) as writer:

            def write(row: Mapping[str, Any]) -> None:
                for key, value in row.items():
                    if key != "round" and isinstance(value, int | float):
                        writer.add_scalar(_tag(key), value, row["round"])

            yield write


def _tag(key: str) -> str:
    """TensorBoard groups its charts by what stands before the slash."""
    split = next((split for split in SPLITS if key.startswith(f"{split}_")), None)
    return f"{split}/{key.removeprefix(f'{split}_')}" if split else f"round/{key}"
