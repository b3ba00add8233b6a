"""What clients remember from round to round, such as control variates and error feedback."""

from __future__ import annotations

import os
import tempfile
import weakref
import zlib
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import suppress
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

HELD = 1 << 48  # added to a client's number, for a value that waits beyond its round

Location = Tensor | int  # the value itself, or its slot in a file


class ClientStateStore:
    """New values are staged, and replace the old only for clients whose update the server accepted.

    Values and their copies for checkpoints take at most `mib` of RAM; the rest go to files. Clients are
    sampled at random, so no eviction policy would help: a value stays in RAM if there is room for it.
    """

    def __init__(self, mib: float = DEFAULT_MIB) -> None:
        self._free_bytes = int(mib * 2**20) // (1 + CHECKPOINTS_ALIVE)
        self._folder: Path | None = None
        self._columns: dict[str, _Column] = {}
        self._marked = False

    def use_folder(self, run: Path) -> None:
        """Keep the files in a run folder, so that `state` only has to point into them. Call it first."""
        self._folder = run / FOLDER

    def read(
        self, clients: Sequence[int], prefixes: tuple[str, ...] = ("",), marked: bool = False
    ) -> Tensors:
        """A row for each client: zeros for newcomers, and nothing at all if every one is new.

        Only the names that begin with one of the `prefixes` are read. `marked`: as they were at the `mark`.
        """
        return {
            name: column.rows([~c if ~c in column.committed else c for c in clients] if marked else clients)
            for name, column in self._columns.items()
            if name.startswith(prefixes) and any(client in column.committed for client in clients)
        }

    def mark(self) -> None:
        """Keep the present values until the next call. Once one is replaced, it stands under `~client`."""
        self._marked = True
        for column in self._columns.values():
            for key in [key for key in column.committed if key < 0]:
                self._drop(column, column.committed.pop(key))

    def snapshot(self, prefixes: tuple[str, ...]) -> ClientStateStore:
        """A store to read the present values from, also after later rounds and `close`. It copies none."""
        kept = ClientStateStore()
        kept._columns = {
            name: own.snapshot() for name, own in self._columns.items() if name.startswith(prefixes)
        }
        return kept

    def stage(self, clients: Sequence[int], memory: Tensors) -> None:
        for name, rows in memory.items():
            column = self._column(name, rows)
            for client, row in zip(clients, rows.cpu(), strict=True):
                self._drop(column, column.staged.pop(client, None))
                column.staged[client] = self._put(column, row)

    def hold(self) -> None:
        """Keep the staged values, in checkpoints too, until their client is accepted or stages others."""
        clients = {client for column in self._columns.values() for client in column.staged}
        for column in self._columns.values():
            for client in clients:
                self._drop(column, column.committed.pop(HELD + client, None))
            while column.staged:
                client, location = column.staged.popitem()
                column.committed[HELD + client] = location

    def commit(self, accepted: Collection[int]) -> None:
        for column in self._columns.values():
            for client in accepted:
                if HELD + client in column.committed:
                    column.staged[client] = column.committed.pop(HELD + client)
                if client in column.staged:
                    self._replace(column, client)
                    column.committed[client] = column.staged.pop(client)
            while column.staged:
                self._drop(column, column.staged.popitem()[1])

    def state(self) -> Tensors:
        """For a checkpoint. If it points into a run folder, it is valid until two later ones are taken."""
        state: Tensors = {"marked": torch.tensor(True)} if self._marked else {}
        for name, column in self._columns.items():
            slots = {
                c: location
                for c, location in column.committed.items()
                if isinstance(location, int) and self._folder
            }
            column.pin(slots.values())
            clients = [client for client in column.committed if client not in slots]
            parts = {
                "clients": torch.tensor(clients, dtype=torch.int64),
                "rows": column.rows(clients),
                "slots": torch.tensor(list(slots.items()), dtype=torch.int64).view(-1, 2),
                "checksums": torch.tensor([column.checksums[s] for s in slots.values()], dtype=torch.int64),
            }
            state |= prefixed(name, parts)
        return state

    def restore(self, state: Tensors) -> None:
        self.close()
        self._marked = "marked" in state
        for name in [key.removesuffix("/rows") for key in state if key.endswith("/rows")]:
            parts = under(name, state)
            column = self._column(name, parts["rows"])
            column.reopen(dict(parts["slots"].tolist()), parts.get("checksums"))
            for client, row in zip(parts["clients"].tolist(), parts["rows"].cpu(), strict=True):
                column.committed[client] = self._put(column, row)

    def close(self) -> None:
        while self._columns:
            column = self._columns.popitem()[1]
            for location in (*column.committed.values(), *column.staged.values()):
                self._drop(column, location)

    def _column(self, name: str, rows: Tensor) -> _Column:
        if name not in self._columns:
            path = self._folder / f"{quote(name, safe='')}.bin" if self._folder else None
            self._columns[name] = _Column(rows.shape[1:], rows.dtype, path)
        column = self._columns[name]
        if (rows.shape[1:], rows.dtype) != (column.shape, column.dtype):
            raise RunError(f"the shape or type of '{name}' in the clients' memory has changed")
        return column

    def _replace(self, column: _Column, client: int) -> None:
        old = column.committed.get(client)
        if not self._marked or ~client in column.committed:
            self._drop(column, old)
        elif old is None:
            column.committed[~client] = self._put(column, torch.zeros(column.shape, dtype=column.dtype))
        else:
            column.committed[~client] = old

    def _put(self, column: _Column, row: Tensor) -> Location:
        if column.size > self._free_bytes:
            return column.write(row)
        self._free_bytes -= column.size
        return row.clone()

    def _drop(self, column: _Column, location: Location | None) -> None:
        if isinstance(location, Tensor):
            self._free_bytes += column.size
        elif location is not None:
            column.release(location)


class _Column:
    """Every client's value of one name. A slot of its file is not reused while a checkpoint points to it."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, path: Path | None) -> None:
        self.shape, self.dtype, self.size = shape, dtype, shape.numel() * dtype.itemsize
        self.committed: dict[int, Location] = {}
        self.staged: dict[int, Location] = {}
        self.checksums: dict[int, int] = {}  # by slot
        self._path = path
        self._file: BinaryIO | None = None
        self._slots = 0
        self._free: list[int] = []
        self._retired: list[int] = []  # free once no checkpoint points to them
        self._pinned: deque[set[int]] = deque(maxlen=CHECKPOINTS_ALIVE)
        self._snapshots: weakref.WeakSet[_Column] = weakref.WeakSet()
        self._original: _Column | None = None  # of a snapshot, whose file it reads

    def snapshot(self) -> _Column:
        kept = _Column(self.shape, self.dtype, self._path)
        kept.committed, kept._original = dict(self.committed), self
        kept.checksums = {
            slot: self.checksums[slot] for slot in kept.committed.values() if isinstance(slot, int)
        }
        self._snapshots.add(kept)
        return kept

    def rows(self, clients: Sequence[int]) -> Tensor:
        locations = list(map(self.committed.get, clients))
        in_memory = {place: own for place, own in enumerate(locations) if isinstance(own, Tensor)}
        if clients and len(in_memory) == len(clients):
            return torch.stack(list(in_memory.values()))
        rows = torch.zeros(len(clients), *self.shape, dtype=self.dtype)
        if in_memory:
            rows[list(in_memory)] = torch.stack(list(in_memory.values()))
        for place, slot in enumerate(locations):
            if isinstance(slot, int):
                (self._original or self)._at(slot).readinto(content := _bytes(rows[place]))  # type: ignore[attr-defined]
                if self._original and zlib.crc32(content) != self.checksums[slot]:
                    raise RunError(f"{self._path} has changed: the run has been resumed since this result")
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
        held = (*self._pinned, *(snapshot.checksums for snapshot in self._snapshots))
        (self._retired if any(slot in slots for slots in held) else self._free).append(slot)

    def pin(self, slots: Collection[int]) -> None:
        self._pinned.append(set(slots))
        retired, self._retired = self._retired, []
        for slot in retired:
            self.release(slot)

    def reopen(self, slots: dict[int, int], checksums: Tensor | None) -> None:
        """Take over the clients' slots that a checkpoint points to. Older ones have no `checksums`."""
        self._slots = max(slots.values(), default=-1) + 1
        length = self._path.stat().st_size if self._path and self._path.exists() else 0
        if length < self._slots * self.size:
            raise InputError(f"{self._path} is missing or cut short, and the checkpoint needs it")
        self.checksums = {slot: zlib.crc32(self._at(slot).read(self.size)) for slot in slots.values()}
        if checksums is not None and checksums.tolist() != list(self.checksums.values()):
            raise InputError(f"{self._path} is damaged: it is not what the checkpoint was written with")
        self.committed.update(slots)
        self._free = sorted(set(range(self._slots)) - set(slots.values()))
        self.pin(slots.values())

    def _at(self, slot: int) -> BinaryIO:
        if self._file is None:
            if self._path is not None:
                self._path.parent.mkdir(exist_ok=True)
                self._path.touch()
            self._file = self._path.open("rb+") if self._path else tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, _close, self._file)  # once no snapshot needs it either
        self._file.seek(slot * self.size)
        return self._file


def sync(run: Path) -> None:
    """Put a run folder's memory files safely on disk, before a checkpoint that points into them."""
    for path in (run / FOLDER).glob("*.bin"):
        with path.open("rb+") as file:
            os.fsync(file.fileno())


def _close(file: BinaryIO) -> None:
    with suppress(OSError):  # `write` has reported it
        file.close()


def _bytes(row: Tensor) -> memoryview:
    return row.view(-1).view(torch.uint8).numpy().data
