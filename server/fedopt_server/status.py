"""The files by which `fedopt status` and `fedopt stop` talk to a server. They need no torch."""

from __future__ import annotations

import time
from collections import Counter
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedopt.core.errors import InputError
from fedopt.core.files import writing
from fedopt.core.text import printable

STATUS, STOP = "status.json", "stop"
SILENCE = 5  # seconds without a touch of the file, after which its server is taken to be gone

Stage = Literal["waiting", "running", "finished", "stopped", "failed", "interrupted", "silent"]
State = Literal[
    "connected", "training", "evaluating", "late", "answered", "refused", "disconnected", "absent"
]
STAGES: dict[Stage, str] = {
    "waiting": "waiting for clients",
    "running": "running",
    "finished": "finished",
    "stopped": "stopped for good",
    "failed": "failed; the server's log has the reason",
    "interrupted": "interrupted; --resume carries on",
    "silent": "its server does not answer, and may have been killed; --resume carries on",
}


class ClientStatus(BaseModel):
    state: State
    reason: str = ""
    last_round: int | None = None  # in which its update counted
    expires: float | None = None  # its certificate, in seconds since 1970


class Status(BaseModel):
    format: Literal[1] = 1
    study: str
    kind: str
    address: str
    stage: Stage
    round: int = 0  # the last finished one
    rounds: int | None = None
    quorum: int
    metrics: dict[str, float] = {}  # the latest of each
    expires: float | None = None  # the server's certificate
    clients: dict[str, ClientStatus]

    @property
    def live(self) -> bool:
        return self.stage in ("waiting", "running")

    @classmethod
    def read(cls, folder: Path) -> Status:
        path = folder / STATUS
        try:
            status, age = cls.model_validate_json(path.read_bytes()), time.time() - path.stat().st_mtime
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{folder} has no {STATUS}. Name the --out folder of a server.") from None
        except ValidationError as error:
            raise InputError(f"{path} is damaged or of a later release: {error.errors()[0]['msg']}") from None
        if status.live and age > SILENCE:
            status.stage = "silent"
        if not status.live:
            for client in status.clients.values():
                if client.state in ("connected", "training", "evaluating"):
                    client.state = "disconnected"
        return status

    def write(self, folder: Path) -> None:
        """Atomic, but not synced: it is written often, and a crash loses nothing with it."""
        partial = folder / f".{STATUS}.partial"
        with writing(folder / STATUS):
            partial.write_text(self.model_dump_json(), encoding="utf-8")
            partial.replace(folder / STATUS)

    def text(self) -> str:
        progress = f", round {self.round} of {self.rounds}" if self.rounds else f" ({self.kind})"
        counts = Counter(client.state for client in self.clients.values())
        lines = [
            f"study {self.study:.8} on {self.address}{progress}: {STAGES[self.stage]}",
            f"{', '.join(f'{count} {state}' for state, count in counts.items()) or 'no client has called'}"
            f"; the quorum is {self.quorum}",
        ]
        rows = [("client", "state", "last round", "certificate until", "reason")] * bool(self.clients)
        for name, client in self.clients.items():
            until = time.strftime("%F", time.gmtime(client.expires)) if client.expires else "-"
            rows.append((name, client.state, str(client.last_round or "-"), until, client.reason))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join(printable(line, 1000) for line in lines)
