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
from fedopt_server.clients import RefusedError

FILE = "deployment.json"


class ClientRegistry(BaseModel):
    """A number is reserved while its client joins, and is permanent once that client can be sampled."""

    format: Literal[1] = 1
    run: str = Field(default_factory=lambda: uuid.uuid4().hex)
    population: int = 0  # when the run began
    numbers: dict[str, int] = {}  # the permanent ones
    description: Description | None = None  # what sites agreed on
    _reserved: dict[str, int] = {}

    @classmethod
    def read(cls, folder: Path) -> ClientRegistry:
        if not (path := folder / FILE).exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise InputError(f"{path} is damaged or of a later release: {error.errors()[0]['msg']}") from None

    def write(self, folder: Path) -> None:
        write_text(folder / FILE, self.model_dump_json())

    def reserve(self, name: str, partition: int | None, may_grow: bool) -> int:
        """The client's number: its partition, or for a site the lowest that is free."""
        if (held := self.numbers.get(name, self._reserved.get(name))) is not None:
            if partition not in (None, held):
                raise RefusedError(f"{name} has partition {held} in this run, not {partition}")
            return held
        taken = {*self.numbers.values(), *self._reserved.values()}
        if partition is None:
            number = next(free for free in itertools.count() if free not in taken)
            if number >= self.population and not may_grow:
                raise RefusedError(
                    f"this run began with {self.population} clients, and its method depends on that number. "
                    "Set deployment.clients in the next run to leave room."
                )
        elif (number := partition) >= self.population:
            raise RefusedError(f"--partition {partition}: the data has partitions 0 to {self.population - 1}")
        elif number in taken:
            raise RefusedError(f"--partition {partition} belongs to another client in this run")
        self._reserved[name] = number
        return number

    def release(self, name: str) -> None:
        self._reserved.pop(name, None)

    def confirm(self, name: str) -> None:
        if name not in self.numbers:
            self.numbers[name] = self._reserved.pop(name)
