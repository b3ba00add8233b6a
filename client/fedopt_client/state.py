"""A client's memory on disk, one file for each round that the server may still refer to."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Collection
from pathlib import Path

from fedopt.errors import InputError
from fedopt.messages import Tensors
from fedopt.runs.files import discard_unfinished, read_tensors, write_tensors

FORMAT = "1"


def default_folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "fedopt")


def claim_folder(folder: Path, option: str) -> Path:
    folder = folder.expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another {option}.") from None
    return folder


class StoredMemory:
    """A version is on disk before its update leaves, and is used only if the server says that it counted.

    So a kill at any moment, on either side, leaves the two in agreement.
    """

    def __init__(self, folder: Path, name: str, run: str) -> None:
        # Hashed, because the server chose it.
        self.folder = folder / f"{name}-{hashlib.sha256(run.encode()).hexdigest()[:16]}"
        self._used = self.folder.exists()  # most methods have no memory

    def read(self, round: int) -> Tensors:
        if not self._used or not (path := self._path(round)).exists():
            return {}
        tensors, metadata = read_tensors(path)
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path} was written by another release of fedopt")
        return tensors

    def write(self, round: int, memory: Tensors, keep: Collection[int]) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._used = True
        write_tensors(self._path(round), memory, {"format": FORMAT})
        for path in set(self.folder.glob("round-*")) - set(map(self._path, [round, *keep])):
            path.unlink(missing_ok=True)
        discard_unfinished(self.folder)

    def _path(self, round: int) -> Path:
        return self.folder / f"round-{round}.safetensors"
