"""Which clients a round has been summed over before, so that repeating it gives none of them away."""

from __future__ import annotations

import json
import os
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

FILE = "secure_sums.jsonl"


class SumHistory:
    """A round is summed again after a resume, or at another scale. The two sums' difference is a sum too."""

    def __init__(self) -> None:
        self._path: Path | None = None
        self._earlier: defaultdict[int, list[frozenset[int]]] = defaultdict(list)

    def use_folder(self, folder: Path) -> None:
        self._path = folder / FILE
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            if line.endswith("}"):  # after a line that a kill cut short, nothing was unmasked
                entry = json.loads(line)
                self._earlier[entry["round"]].append(frozenset(entry["clients"]))

    def has(self, round: int) -> bool:
        return bool(self._earlier.get(round))

    def safe_part(self, round: int, clients: Collection[int], least: int) -> list[int]:
        """Those of `clients` with which no mix of the round's sums covers fewer than `least` clients."""
        if not (earlier := self._earlier[round]):
            return sorted(clients)
        # Clients that were in the same sums cannot be told apart so far. Each group stays whole, or splits
        # into two that are both large enough.
        groups, present = defaultdict(list), set(clients)
        for client in sorted(present.union(*earlier)):
            groups[tuple(client in summed for summed in earlier)].append(client)
        kept: list[int] = []
        for group in groups.values():
            own = [client for client in group if client in present]
            if len(own) < len(group):
                own = own[: max(0, len(group) - least)]
            kept += own if len(own) >= least else ()
        return sorted(kept)

    def record(self, round: int, clients: Collection[int]) -> None:
        """Before their sum is unmasked."""
        self._earlier[round].append(frozenset(clients))
        self._earlier.pop(round - 1, None)
        if self._path is not None:
            with self._path.open("a") as file:
                file.write("\n" + json.dumps({"round": round, "clients": sorted(clients)}))
                file.flush()
                os.fsync(file.fileno())
