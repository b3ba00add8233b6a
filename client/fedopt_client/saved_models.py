"""Where `--save` puts the final model of each study."""

from __future__ import annotations

import filecmp
import shutil
from collections.abc import Callable
from pathlib import Path

from fedopt.core.errors import InputError
from fedopt.core.files import replacing
from fedopt_client.state import claim_folder


class SavedModels:
    """A client that stays keeps each study's model under the study's id, and the latest at `path` too."""

    def __init__(self, path: Path, stays: bool) -> None:
        self._path, self._stays = path.expanduser(), stays
        if not self._free():
            raise InputError(f"{path} exists already. Choose another --save.")
        claim_folder(self._path.parent, "--save")

    def write(self, study: str, write: Callable[[Path], None]) -> Path:
        if not self._stays:
            write(self._path)
            return self._path
        free = self._free()
        write(own := self._path.with_stem(f"{self._path.stem}-{study[:8]}"))
        if free:
            with replacing(self._path) as partial:
                shutil.copyfile(own, partial)
        return own

    def _free(self) -> bool:
        """Whether writing to `path` would lose nothing."""
        path = self._path
        if not (self._stays and path.is_file()):
            return not path.exists()
        kept = (other for other in path.parent.iterdir() if other.name.startswith(f"{path.stem}-"))
        return any(filecmp.cmp(path, other, shallow=False) for other in kept)
