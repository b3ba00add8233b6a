"""What a study's folder holds, and how it is read back."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fedopt.config.files import read_file
from fedopt.core.errors import InputError
from fedopt.core.run_files import CONFIG, MANIFEST, METRICS, read_manifest, read_rows
from fedopt.core.text import printable
from fedopt.sweeps.study import label

FORMAT = 1
INDEX, OUTCOME, RUNS = "study.json", "outcome.json", "runs"


class RunOutcome(NamedTuple):
    status: Literal["done", "diverged", "failed", "unfinished"]
    reason: str = ""

    @property
    def final(self) -> bool:
        """Whether running it again would end the same way."""
        return self.status in ("done", "diverged")


@dataclass
class Trial:
    """A run's place in a study. Two trials with the same settings share a folder."""

    variant: str
    condition: dict[str, str]
    tuned: dict[str, Any]
    seed: int
    target: float | None
    folder: Path
    chosen: bool = True  # False for a candidate of `tune` that lost, or has not won yet
    identity: str = ""  # the end of the folder's name, unless an earlier release named that

    def describe(self) -> str:
        return printable(f"{self.variant}, {label({**self.condition, **self.tuned, 'seed': self.seed})}")

    @cached_property
    def history(self) -> list[dict[str, Any]]:
        return read_history(self.folder)

    @cached_property
    def outcome(self) -> RunOutcome:
        return read_outcome(self.folder)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Its config.yaml. Empty until it has started."""
        return read_file(self.folder / CONFIG) if (self.folder / CONFIG).exists() else {}

    @cached_property
    def scored(self) -> dict[str, dict[str, str]]:
        """By split: whose `model` its figures are of, and on whose `data`. Earlier releases do not say."""
        return read_manifest(self.folder).get("scored", {}) if (self.folder / MANIFEST).exists() else {}

    @property
    def personalised(self) -> bool:
        """Whether its clients are tested on models of their own."""
        return any(own.get("model") == "clients" for own in self.scored.values())


def read_history(folder: Path) -> list[dict[str, Any]]:
    return read_rows(folder / METRICS) if (folder / METRICS).exists() else []


def read_outcome(folder: Path) -> RunOutcome:
    if not (folder / OUTCOME).exists():
        return RunOutcome("unfinished")
    stored = read_stored(folder / OUTCOME)
    return RunOutcome(stored["status"], stored["reason"])


def read_stored(path: Path) -> dict[str, Any]:
    try:
        stored: dict[str, Any] = json.loads(path.read_bytes())
        later = stored["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if later:
        raise InputError(f"{path} was written by a later fedopt; upgrade")
    return stored
