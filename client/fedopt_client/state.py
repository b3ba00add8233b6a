"""What a client keeps on disk: the study that it serves, and its state between rounds."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from fedopt.core.errors import InputError
from fedopt.core.files import discard_unfinished, read_tensors, write_tensors, write_text
from fedopt.core.messages import Tensors
from fedopt.transport.study import Study

FORMAT = "1"
FINAL = "final-round.txt"


def claim_folder(folder: Path, option: str) -> Path:
    folder = folder.expanduser()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}. Choose another {option}.") from None
    return folder


def path_for(folder: Path, name: str, key: str) -> Path:
    """`key` is hashed, because it may be any text."""
    return folder / f"{name}-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


class AcceptedStudy:
    """The one study that a client serves until it ends. With a `path`, that holds across restarts."""

    def __init__(self, path: Path | None, forget: bool) -> None:
        self._path = path
        self.study: Study | None = None
        if path is not None and path.exists() and not forget:
            try:
                self.study = Study.model_validate_json(path.read_bytes())
            except ValidationError:
                raise InputError(
                    f"{path} is damaged or of a later release. --new-study replaces it."
                ) from None

    def accept(self, study: Study) -> None:
        # Only a study that trains can be resumed, so no other outlasts a restart.
        if self.study is None and self._path is not None and study.kind == "train":
            self._path.parent.mkdir(mode=0o700, exist_ok=True)
            write_text(self._path, study.model_dump_json())
        self.study = study

    def end(self) -> None:
        if self._path is not None:
            self._path.unlink(missing_ok=True)


class StateFiles:
    """What a client keeps of one study: `StateVersions` in a folder, a file each."""

    def __init__(self, folder: Path, name: str, run: str) -> None:
        self.folder = path_for(folder, name, run)
        self._used = self.folder.exists()  # most methods keep no state
        self.tested = self.folder / "tested.safetensors"  # digests of its test examples

    @cached_property
    def record(self) -> AcceptedStudy:
        """The settings that this state belongs to. A client that stays has no other record of them."""
        return AcceptedStudy(self.folder / "study.json", forget=False)

    def __str__(self) -> str:
        return str(self.folder)

    def read(self, round: int) -> Tensors:
        if not (self._used and round) or not (path := self._path(round)).exists():
            return {}
        tensors, metadata = read_tensors(path)
        if metadata.get("format") != FORMAT:
            raise InputError(f"{path} was written by another release of fedopt")
        return tensors

    def write(self, round: int, state: Tensors, keep: Collection[int]) -> None:
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self._used = True
        write_tensors(self._path(round), state, {"format": FORMAT})
        for path in set(self.folder.glob("round-*")) - set(map(self._path, [round, *keep])):
            path.unlink(missing_ok=True)
        discard_unfinished(self.folder)

    def mark_final(self, round: int) -> None:
        if self._path(round).exists():
            write_text(self.folder / FINAL, str(round))

    def final(self) -> Tensors:
        """The version that goes with the study's final model."""
        return self.read(int(path.read_text())) if (path := self.folder / FINAL).exists() else {}

    def _path(self, round: int) -> Path:
        return self.folder / f"round-{round}.safetensors"
