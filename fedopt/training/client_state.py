"""What clients remember from round to round, such as control variates and error feedback."""

from __future__ import annotations

import os
import tempfile
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote

import torch
from torch import Tensor

from fedopt.core.errors import InputError, RunError
from fedopt.core.messages import Tensors, prefixed, under

FOLDER = "memory"
DEFAULT_MIB = 512
# A checkpoint can be taken while the one before it is being written, and each is a copy of what is in RAM.
CHECKPOINTS_ALIVE = 2

Place = Tensor | int  # the value itself, or its slot in a file


class ClientStateStore:
    """New values are staged, and replace the old only for clients whose update the server accepted.

    Values and their copies for checkpoints take at most `mib` of RAM; the rest go to files. Clients are
    sampled at random, so nothing is gained by choosing who stays in RAM: it is whoever finds room.
    """

    def __init__(self, mib: float = DEFAULT_MIB) -> None:
        self._room = int(mib * 2**20) // (1 + CHECKPOINTS_ALIVE)
        self._folder: Path | None = None
        self._shelves: dict[str, _Shelf] = {}

    def use_folder(self, run: Path) -> None:
        """Keep the files in a run folder, so that `state` only has to point into them. Call it first."""
        self._folder = run / FOLDER

    def read(self, clients: Sequence[int]) -> Tensors:
        """A row for each client: zeros for newcomers, and nothing at all if every one is new."""
        return {
            name: shelf.rows(clients)
            for name, shelf in self._shelves.items()
            if any(client in shelf.kept for client in clients)
        }

    def stage(self, clients: Sequence[int], memory: Tensors) -> None:
        for name, rows in memory.items():
            shelf = self._shelf(name, rows)
            for client, row in zip(clients, rows.cpu(), strict=True):
                self._drop(shelf, shelf.staged.pop(client, None))
                shelf.staged[client] = self._put(shelf, row)

    def commit(self, accepted: Collection[int]) -> None:
        for shelf in self._shelves.values():
            for client in accepted:
                if client in shelf.staged:
                    self._drop(shelf, shelf.kept.get(client))
                    shelf.kept[client] = shelf.staged.pop(client)
            while shelf.staged:
                self._drop(shelf, shelf.staged.popitem()[1])

    def state(self) -> Tensors:
        """With a folder, it can be restored until two later ones have been taken. Without, always."""
        state: Tensors = {}
        for name, shelf in self._shelves.items():
            slots = {c: place for c, place in shelf.kept.items() if isinstance(place, int) and self._folder}
            shelf.pin(slots.values())
            clients = [client for client in shelf.kept if client not in slots]
            parts = {
                "clients": torch.tensor(clients, dtype=torch.int64),
                "rows": shelf.rows(clients),
                "slots": torch.tensor(list(slots.items()), dtype=torch.int64).view(-1, 2),
                "checksums": torch.tensor([shelf.checksums[s] for s in slots.values()], dtype=torch.int64),
            }
            state |= prefixed(name, parts)
        return state

    def restore(self, state: Tensors) -> None:
        self.close()
        for name in [key.removesuffix("/rows") for key in state if key.endswith("/rows")]:
            parts = under(name, state)
            shelf = self._shelf(name, parts["rows"])
            shelf.reopen(dict(parts["slots"].tolist()), parts.get("checksums"))
            for client, row in zip(parts["clients"].tolist(), parts["rows"].cpu(), strict=True):
                shelf.kept[client] = self._put(shelf, row)

    def close(self) -> None:
        while self._shelves:
            shelf = self._shelves.popitem()[1]
            for place in (*shelf.kept.values(), *shelf.staged.values()):
                self._drop(shelf, place)
            shelf.close()

    def _shelf(self, name: str, rows: Tensor) -> _Shelf:
        if name not in self._shelves:
            path = self._folder / f"{quote(name, safe='')}.bin" if self._folder else None
            self._shelves[name] = _Shelf(rows.shape[1:], rows.dtype, path)
        shelf = self._shelves[name]
        if (rows.shape[1:], rows.dtype) != (shelf.shape, shelf.dtype):
            raise RunError(f"the shape or type of '{name}' in the clients' memory has changed")
        return shelf

    def _put(self, shelf: _Shelf, row: Tensor) -> Place:
        if shelf.size > self._room:
            return shelf.write(row)
        self._room -= shelf.size
        return row.clone()

    def _drop(self, shelf: _Shelf, place: Place | None) -> None:
        if isinstance(place, Tensor):
            self._room += shelf.size
        elif place is not None:
            shelf.release(place)


class _Shelf:
    """Every client's value of one name. A slot of its file is not reused while a checkpoint points to it."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, path: Path | None) -> None:
        self.shape, self.dtype, self.size = shape, dtype, shape.numel() * dtype.itemsize
        self.kept: dict[int, Place] = {}
        self.staged: dict[int, Place] = {}
        self.checksums: dict[int, int] = {}  # by slot
        self._path = path
        self._file: BinaryIO | None = None
        self._slots = 0
        self._free: list[int] = []
        self._retired: list[int] = []  # free once no checkpoint points to them
        self._pinned: deque[set[int]] = deque(maxlen=CHECKPOINTS_ALIVE)

    def rows(self, clients: Sequence[int]) -> Tensor:
        rows = torch.empty(len(clients), *self.shape, dtype=self.dtype)
        for client, row in zip(clients, rows, strict=True):
            place = self.kept.get(client)
            if place is None:
                row.zero_()
            elif isinstance(place, Tensor):
                row.copy_(place)
            else:
                self._at(place).readinto(_bytes(row))  # type: ignore[attr-defined]
        return rows

    def write(self, row: Tensor) -> int:
        slot = self._free.pop() if self._free else self._slots
        self._slots = max(self._slots, slot + 1)
        try:
            file = self._at(slot)
            file.write(content := _bytes(row.contiguous()))
            self.checksums[slot] = zlib.crc32(content)
            file.flush()
        except OSError as error:
            where = self._path or tempfile.gettempdir()
            raise RunError(f"cannot write the clients' memory to {where}: {error.strerror}") from None
        return slot

    def release(self, slot: int) -> None:
        (self._retired if any(slot in slots for slots in self._pinned) else self._free).append(slot)

    def pin(self, slots: Collection[int]) -> None:
        self._pinned.append(set(slots))
        retired, self._retired = self._retired, []
        for slot in retired:
            self.release(slot)

    def reopen(self, slots: dict[int, int], checksums: Tensor | None) -> None:
        """Take over the clients' slots that a checkpoint points to. Format 1 may lack the checksums."""
        self._slots = max(slots.values(), default=-1) + 1
        length = self._path.stat().st_size if self._path and self._path.exists() else 0
        if length < self._slots * self.size:
            raise InputError(f"{self._path} is missing or cut short, and the checkpoint needs it")
        self.checksums = {slot: zlib.crc32(self._at(slot).read(self.size)) for slot in slots.values()}
        if checksums is not None and checksums.tolist() != list(self.checksums.values()):
            raise InputError(f"{self._path} is damaged: it is not what the checkpoint was written with")
        self.kept.update(slots)
        self._free = sorted(set(range(self._slots)) - set(slots.values()))
        self.pin(slots.values())

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _at(self, slot: int) -> BinaryIO:
        if self._file is None and self._path is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
        elif self._file is None and self._path is not None:
            self._path.parent.mkdir(exist_ok=True)
            self._path.touch()
            self._file = self._path.open("rb+")
        assert self._file is not None
        self._file.seek(slot * self.size)
        return self._file


def sync(run: Path) -> None:
    """Put a run folder's memory files safely on disk, before a checkpoint that points into them."""
    for path in (run / FOLDER).glob("*.bin"):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _bytes(row: Tensor) -> memoryview:
    return row.view(-1).view(torch.uint8).numpy().data
