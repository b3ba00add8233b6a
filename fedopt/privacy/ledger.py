"""What a private run keeps in its folder, so that no resume can spend the budget twice."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import safetensors

from fedopt.core.errors import InputError
from fedopt.core.files import read_tensors, write_tensors, write_text
from fedopt.core.run_files import CHECKPOINT
from fedopt.privacy.mechanism import Release

FORMAT = 1
TERMS = "privacy.json"
RELEASE = "released-{}.safetensors"


class Ledger:
    """The terms that the run began with, and each secret release that no checkpoint holds yet.

    A release is on disk before anything is computed from it. A round that is run again after a crash
    takes it from here, since fresh noise on the same round would be a second release.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.terms = self._read_terms()
        self._kept = sorted(
            int(path.stem.partition("-")[2]) for path in folder.glob(RELEASE.format("[0-9]*"))
        )
        checkpointed = self._checkpointed()
        self.released = max([checkpointed, *self._kept, self.terms["released"] if self.terms else 0])
        if self.released and self.terms is None:
            raise InputError(f"{folder} holds a run without a {TERMS}, so what it has spent is not known")
        if set(range(checkpointed + 1, self.released + 1)) - set(self._kept):
            raise InputError(
                f"{folder} has released {self.released} rounds, and its checkpoint holds {checkpointed}. "
                "Playing the others again would exceed the privacy budget: put the latest checkpoint back."
            )

    def agree(self, terms: dict[str, Any]) -> None:
        if self.terms is None:
            self._write_terms(terms)

    def recall(self, round: int) -> Release | None:
        return Release(**read_tensors(self._path(round))[0]) if round in self._kept else None

    def record(self, round: int, release: Release) -> None:
        write_tensors(self._path(round), release._asdict(), {"format": str(FORMAT)})
        sync_names(self._folder)
        self._forget(self._checkpointed())
        self._kept.append(round)

    def close(self) -> None:
        """Delete the releases that the checkpoint holds. Their count stays, to refuse an older one."""
        if self.terms is not None and self._kept:
            self._write_terms(self.terms | {"released": self._kept[-1]})
            sync_names(self._folder)
            self._forget(self._checkpointed())

    def _forget(self, checkpointed: int) -> None:
        while self._kept and self._kept[0] <= checkpointed:
            self._path(self._kept.pop(0)).unlink(missing_ok=True)

    def _write_terms(self, terms: dict[str, Any]) -> None:
        write_text(self._folder / TERMS, json.dumps({"format": FORMAT, **terms}))
        self.terms = terms

    def _path(self, round: int) -> Path:
        return self._folder / RELEASE.format(round)

    def _read_terms(self) -> dict[str, Any] | None:
        path = self._folder / TERMS
        if not path.exists():
            return None
        try:
            terms: dict[str, Any] = json.loads(path.read_bytes())
            if terms["format"] > FORMAT:
                raise ValueError("it was written by a later fedopt")
            noise, released = float(terms["noise_multiplier"]), int(terms.get("released", 0))
            return terms | {"noise_multiplier": noise, "secret": terms["secret"], "released": released}
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"cannot read {path}: {error}") from None

    def _checkpointed(self) -> int:
        path = self._folder / CHECKPOINT
        if not path.exists():
            return 0
        try:
            with safetensors.safe_open(path, "pt") as file:
                return int(file.get_tensor("progress")[0])
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"cannot read {path}: {error}") from None


def sync_names(folder: Path) -> None:
    """Make a new file's name survive a power cut."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
