"""What a server does beside its rounds: it keeps its status, and watches certificates and the stop file."""

from __future__ import annotations

import logging
import math
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedopt.core.errors import InputError, RunError
from fedopt.core.messages import TaskKind
from fedopt.transport.credentials import Credentials
from fedopt_server.clients import RemoteClient, StudyStopped
from fedopt_server.connections import Connections
from fedopt_server.network import GrpcServer
from fedopt_server.status import STATUS, STOP, ClientStatus, Stage, State, Status

log = logging.getLogger(__name__)

SECONDS = 0.5


class Monitor:
    def __init__(
        self,
        connections: Connections,
        network: GrpcServer,
        folder: Path | None,
        credentials: Credentials | None,
    ) -> None:
        self._connections, self._network, self._folder = connections, network, folder
        self._expires = credentials.expires if credentials else None
        self.stage: Stage = "waiting"
        self.round = 0
        self.accepted_rounds: Mapping[int, int] = {}
        self._metrics: dict[str, float] = {}
        self._written: Status | None = None
        with suppress(InputError, OSError):  # a resumed study shows where it stood
            if folder is not None and (former := Status.read(folder)).study == connections.registry.run:
                self.round, self._metrics = former.round, former.metrics
        self._roster_edited = False
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fedopt-monitor", daemon=True)
        self._look()
        self._thread.start()

    def show(self, row: Mapping[str, Any]) -> None:
        """Takes each round's row."""
        numbers = {k: v for k, v in row.items() if isinstance(v, int | float) and math.isfinite(v)}
        self.round, self._metrics = row["round"], self._metrics | numbers

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self._look()

    def _watch(self) -> None:
        while not self._closed.wait(SECONDS):
            self._look()

    def _look(self) -> None:
        stop = self._folder is not None and os.path.exists(self._folder / STOP)  # noqa: PTH110 (never raises)
        self.status = status = self._network.run(self._inspect(stop))
        if self._folder is not None:
            with suppress(OSError):  # a full disk is for the run's own files to report
                if status != self._written:
                    status.write(self._folder)
                    self._written = status
                os.utime(self._folder / STATUS)

    async def _inspect(self, stop: bool) -> Status:
        connections = self._connections
        if stop:
            connections.interrupt(
                StudyStopped(f"the study is stopped for good, as {self._folder}/{STOP} asks")
            )
        elif self._expires is not None and self._expires < datetime.now(UTC):
            connections.interrupt(RunError("the server's certificate has expired. Renew it"))
        # An edit is left until the next look, since a roster that is being copied is empty for a moment.
        edited = connections.roster is not None and connections.roster.edited()
        self._roster_edited = edited and not self._roster_edited
        if not self._roster_edited:
            connections.check_certificates()
        return Status(
            study=connections.registry.run,
            kind=connections.kind,
            address=self._network.address,
            stage=self.stage,
            round=self.round,
            rounds=connections.config.rounds if connections.kind == "train" else None,
            quorum=connections.quorum,
            metrics=self._metrics,
            expires=self._expires.timestamp() if self._expires else None,
            clients=self._clients(),
        )

    def _clients(self) -> dict[str, ClientStatus]:
        connections, attendance = self._connections, self._connections.attendance
        joined = {client.name: client for client in connections.clients.values()}
        numbers = {} if connections.config.hides_clients else connections.registry.numbers
        names = {*(attendance.invited or ()), *connections.registry.numbers, *attendance.called}
        return {
            name: ClientStatus(
                state=self._state(name, joined.get(name)),
                reason=attendance.refusals.get(name, ""),
                last_round=self.accepted_rounds.get(numbers.get(name, -1)),
                expires=connections.expiries.get(name),
            )
            for name in sorted(names | set(filter(attendance.invites, attendance.refusals)))
        }

    def _state(self, name: str, client: RemoteClient | None) -> State:
        connections, attendance = self._connections, self._connections.attendance
        if client is not None and client.connection is not None:
            if connections.config.hides_clients:  # the rest would show who is sampled
                return "connected"
            if client.assignment is not None and client.assignment.reply is not None:
                return "training" if client.assignment.header.kind == TaskKind.TRAIN else "evaluating"
            return "late" if client.late else "connected"
        if name in connections.answers:
            return "answered"
        if name in attendance.refusals:
            return "refused"
        if connections.is_calling(name):
            return "connected"
        return "disconnected" if name in attendance.called else "absent"
