"""Which number each client has, and what else a resumed server must remember of its clients."""

from __future__ import annotations

import itertools
import uuid
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from fedopt.core.errors import InputError
from fedopt.core.files import write_text
from fedopt.data.description import Description

RECORD = "deployment.json"


class Record(BaseModel):
    format: Literal[1] = 1
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    population: int = 0  # when the run began
    numbers: dict[str, int] = {}
    description: Description | None = None  # what sites agreed on

    @classmethod
    def read(cls, folder: Path) -> Record:
        if not (path := folder / RECORD).exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged or of a later release: {error.errors()[0]['msg']}") from None

    def write(self, folder: Path) -> None:
        write_text(folder / RECORD, self.model_dump_json())


class NoSeat(Exception):
    pass


class Seating:
    """A number is held while its client joins, and is its own for good once it is in the record."""

    def __init__(self, record: Record, may_grow: bool) -> None:
        self._record, self._may_grow = record, may_grow
        self._numbers = dict(record.numbers)
        self._names = {number: name for name, number in self._numbers.items()}

    def claim(self, name: str, partition: int | None) -> int:
        population, held = self._record.population, self._numbers.get(name)
        if held is not None and partition not in (None, held):
            raise NoSeat(f"{name} has partition {held} in this run, not {partition}")
        if held is not None:
            return held
        if partition is None:
            number = next(free for free in itertools.count() if free not in self._names)
            if number >= population and not self._may_grow:
                raise NoSeat(
                    f"this run began with {population} clients, and its method depends on that number. "
                    "Set deployment.clients in the next run to leave room."
                )
        elif (number := partition) >= population:
            raise NoSeat(f"--partition {partition}: the data has partitions 0 to {population - 1}")
        elif number in self._names:
            raise NoSeat(f"--partition {partition} belongs to another client in this run")
        self._numbers[name], self._names[number] = number, name
        return number

    def release(self, name: str) -> None:
        if name in self._numbers and name not in self._record.numbers:
            del self._names[self._numbers.pop(name)]

    def confirm(self, name: str) -> None:
        self._record.numbers[name] = self._numbers[name]
