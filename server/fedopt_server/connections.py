"""Who is connected, and what each has been asked to do. It changes only on the network thread."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import grpc

from fedopt.config.schema import Config
from fedopt.core.errors import FedoptError, RunError
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.addresses import MOST_LISTED, listed
from fedopt.transport.audit import SERVER_FILE, AuditLog
from fedopt.transport.queries import Query, QueryAnswer
from fedopt.transport.server_setup import Introduction, site_source
from fedopt.transport.settings import shared_settings
from fedopt_server.assignments import TRANSFERS, Assignment, NoReply
from fedopt_server.attendance import Attendance
from fedopt_server.clients import Connection, JobSpec, RemoteClient, RunEnd
from fedopt_server.registry import ClientRegistry
from fedopt_server.roster import Roster

log = logging.getLogger(__name__)

LEAST_PATIENCE = 30  # seconds: enough for a client to restart
LOST = NoReply("its connection was lost", by_absence=True)


class Connections:
    def __init__(
        self,
        config: Config,
        registry: ClientRegistry,
        roster: Roster | None,
        folder: Path | None = None,
        query: Query | None = None,
    ) -> None:
        """`folder` gets the audit log. With a `query`, the study does not train."""
        self.config, self.registry, self.roster, self.query = config, registry, roster, query
        self.kind, self.settings = query.kind if query else "train", shared_settings(config)
        self.attendance = Attendance(config.deployment, roster)
        self.audit = AuditLog(folder and folder / SERVER_FILE)
        self.interruption: FedoptError | None = None  # for the engine's thread to raise
        self.job: JobSpec | None = None
        self.end: RunEnd | None = None
        # Not until a resumed run has checked its settings, or a mistake in them would send its clients away.
        self.accepting = False
        self.progress = asyncio.Event()  # wakes calls that wait for one of the three above, or for a notice
        known = filter(None, (config.deployment.clients, self.attendance.admitted))
        # Provisional, until `open` brings the run's own.
        most = min(known, default=config.server.clients_per_round or 1)
        self.quorum = 1 if query else config.server.deployed_quorum(most)
        self.joined: set[str] = set()  # since the server started
        self.waiting: dict[str, Introduction] = {}  # sites that came before there was a job spec
        self.answers: dict[str, QueryAnswer] = {}
        self.expiries: dict[str, float] = {}  # of each client's latest certificate, in seconds since 1970
        self.clients: dict[int, RemoteClient] = {}
        self.downloads, self.uploads = asyncio.Semaphore(TRANSFERS), asyncio.Semaphore(TRANSFERS)
        self.traffic = Counter(bytes_up=0, bytes_down=0)
        self._available: list[RemoteClient] | None = None  # cached until a client joins, leaves or is late
        self._calls: Counter[str] = Counter()  # open ones, by name
        self._open: set[Connection] = set()
        self._incompatible: dict[str, pb.Down] = {}  # the notice of each client that could not join
        self._logged: set[tuple[str, str]] = set()
        self._told_of_end: set[str] = set()
        self._changed = asyncio.Event()
        self.last_arrival = 0.0
        self._deadlines: list[tuple[asyncio.TimerHandle, Sequence[Assignment]]] = []

    @property
    def patience(self) -> float:
        return self.config.deployment.patience or max(self.config.server.deadline, LEAST_PATIENCE)

    def is_calling(self, name: str) -> bool:
        return name in self._calls

    def call_began(self, connection: Connection) -> None:
        self._calls[name := connection.name] += 1
        self._open.add(connection)
        if self.attendance.invites(name):
            self.attendance.called.add(name)
        if connection.certificate is not None:
            self.expiries[name] = connection.certificate.not_valid_after_utc.timestamp()
        for other, notice in self._incompatible.items():
            if other != name and other not in self.waiting and other not in self.joined:
                connection.outbox.put_nowait(notice)

    def call_ended(self, connection: Connection, told_of_end: bool) -> None:
        self._open.remove(connection)
        self._calls -= Counter([name := connection.name])
        if told_of_end:
            self._told_of_end.add(name)
        if name not in self._calls:
            self.waiting.pop(name, None)
            self._release(name)
        self._changed.set()

    def refuse(self, name: str, reason: str, final: bool) -> bool:
        """Returns whether that is news."""
        if final:
            self.waiting.pop(name, None)
            self._release(name)
            self._note_arrival(name, "has declined", logged=False)
        return self.attendance.refuse(name, reason, final)

    def report_incompatible(self, name: str) -> None:
        """The others learn who is missing, but not why."""
        if name not in self._incompatible and len(self._incompatible) < MOST_LISTED:
            text = f"client {name} cannot take part as it is; the server's log has the reason"
            self._incompatible[name] = notice = pb.Down(notice=pb.Notice(text=text))
            for connection in self._open:
                connection.outbox.put_nowait(notice)
            self._notify_calls()

    def absent(self, present: Collection[str]) -> list[str]:
        """The clients that the run expects and that are not in `present`."""
        if (invited := self.attendance.invited) is not None:
            return sorted(set(invited) - set(present))
        absent = sorted((self.registry.numbers.keys() | self._incompatible.keys()) - set(present))
        if site_source(self.config) is None:
            taken = {*self.registry.numbers.values(), *self.clients}
            return absent + [f"partition {n}" for n in range(self.registry.population) if n not in taken]
        unknown = (self.config.deployment.clients or 0) - len(absent) - len(present)
        return [*absent, f"{unknown} site(s) that never connected"] if unknown > 0 else absent

    def arrive(self, name: str, introduction: Introduction) -> None:
        self.waiting[name] = introduction
        self.attendance.admit(name)
        self._note_arrival(name, "is waiting")

    def take_answer(self, name: str, answer: QueryAnswer) -> None:
        self.answers[name] = answer
        self.attendance.admit(name)
        self._note_arrival(name, "has answered")

    def join(self, name: str, number: int, ready: pb.Ready, connection: Connection) -> RemoteClient:
        self._available = None
        self.joined.add(name)
        self.attendance.admit(name)
        client = self.clients.setdefault(number, RemoteClient(name, number))
        if client.connection is not None:
            client.connection.dismiss(f"another process has joined as {name}", grpc.StatusCode.ALREADY_EXISTS)
        elif client.grace_timer is not None:
            client.grace_timer.cancel()
        elif not self._note_arrival(name, "has joined"):
            log.info("client %s is back", name)
        client.connection, client.has_test, client.late = connection, ready.has_test, False
        if (assignment := client.assignment) is not None and assignment.reply is not None:
            held = assignment.header.ticket == ready.holding
            resumed = pb.Task(ticket=ready.holding, resumed=True)
            connection.outbox.put_nowait(pb.Down(task=resumed) if held else assignment)
        if self.end is not None:
            connection.outbox.put_nowait(self.end)
        self._changed.set()
        return client

    def leave(self, client: RemoteClient, connection: Connection, no_reply: NoReply | None = None) -> None:
        """With `no_reply` the client is removed at once. Otherwise it has the grace period to reconnect."""
        if client.connection is connection:
            client.connection = None
            if no_reply is not None:
                self._remove(client, no_reply)
            else:
                grace = self.config.deployment.grace
                client.grace_timer = asyncio.get_running_loop().call_later(grace, self._end_grace, client)

    def caught_up(self, client: RemoteClient) -> None:
        client.late, self._available = False, None
        self._changed.set()

    def interrupt(self, error: FedoptError) -> None:
        """End every wait for clients. Whoever waited raises `error`."""
        if self.interruption is None and self.end is None:
            self.interruption, self._available = error, None
            for client in self.clients.values():
                if client.assignment is not None:
                    client.assignment.close(LOST)
            self._changed.set()

    def raise_if_interrupted(self) -> None:
        if self.interruption is not None and self.end is None:
            raise self.interruption

    async def accept(self) -> None:
        self.accepting = True
        self._notify_calls()

    async def open(self, job: JobSpec, quorum: int) -> None:
        self.job, self.quorum = job, quorum
        await self.accept()

    async def available(self, seconds: float) -> list[RemoteClient]:
        """The clients that can take a task, in order. It waits up to `seconds` for a quorum of them."""
        self.raise_if_interrupted()
        self.enforce_roster()
        if len(self._responsive()) < (quorum := self.quorum):
            if not any(client.late for client in self.clients.values()):
                log.info("waiting up to %.0f s for a quorum of %d client(s)", seconds, quorum)
            if not await self._until(lambda: len(self._responsive()) >= quorum, seconds):
                raise self.no_quorum(len(self._responsive()), self.patience)
        responsive = self._responsive()
        for client in responsive:
            self.registry.confirm(client.name)
        self._available = responsive
        return responsive

    def still_available(self) -> list[RemoteClient] | None:
        """The last result of `available`, if it is still valid. Safe on any thread, and quicker."""
        return None if self.roster is not None and self.roster.edited() else self._available

    def testers(self) -> list[int]:
        clients, numbers = list(self.clients.values()), self.registry.numbers  # a copy, for any thread
        return sorted(c.number for c in clients if c.has_test and not c.late and c.name in numbers)

    def assign(self, assignments: Sequence[Assignment]) -> None:
        for timer, earlier in self._deadlines:
            if all(assignment.reply is None for assignment in earlier):
                timer.cancel()
        for assignment in assignments:
            if (client := self.clients.get(assignment.client)) is None or self.interruption:
                assignment.close(LOST)
                continue
            client.assignment = assignment
            if client.connection is not None:
                client.connection.outbox.put_nowait(assignment)
        seconds = self.config.server.deadline
        timer = asyncio.get_running_loop().call_later(seconds, self._expire, assignments)
        self._deadlines = [*(own for own in self._deadlines if not own[0].cancelled()), (timer, assignments)]

    async def finish(self, end: RunEnd, absent: Collection[str], seconds: float) -> None:
        """Tell every client that the run is over, and wait for those that are on their way back."""
        self.end = end
        self._notify_calls()
        awaited = {*absent, *self._calls, *(client.name for client in self.clients.values())}
        for client in self.clients.values():
            if client.connection is not None:
                client.connection.outbox.put_nowait(end)
        await self._until(lambda: awaited <= self._told_of_end, seconds)
        await self._until(lambda: not self._awaiting_model(), self.config.server.deadline)

    def _awaiting_model(self) -> bool:
        return any(client.connection and client.connection.wants_model for client in self._responsive())

    def _notify_calls(self) -> None:
        self.progress.set()
        self.progress.clear()

    def _responsive(self) -> list[RemoteClient]:
        return [client for _, client in sorted(self.clients.items()) if not client.late]

    def _expire(self, assignments: Sequence[Assignment]) -> None:
        missed = NoReply(f"it missed the deadline of {self.config.server.deadline:g} s", by_absence=True)
        for assignment in assignments:
            if assignment.reply is not None:
                client = self.clients[assignment.client]
                client.late, self._available = True, None
                if client.connection is not None:
                    client.connection.outbox.put_nowait(pb.Down(withdraw=pb.Withdraw()))
                assignment.close(missed)

    def _end_grace(self, client: RemoteClient) -> None:
        if self.end is None:
            log.info("client %s has gone", client.name)
        self._remove(client, LOST)

    def _remove(self, client: RemoteClient, no_reply: NoReply) -> None:
        self._available = None
        del self.clients[client.number]
        if client.assignment is not None:
            client.assignment.close(no_reply)
        if client.name not in self._calls:
            self._release(client.name)
        self._changed.set()

    def _release(self, name: str) -> None:
        if all(client.name != name for client in self.clients.values()):
            self.registry.release(name)

    def enforce_roster(self) -> None:
        if self.roster is not None and self.roster.edited():
            self.check_certificates()

    def check_certificates(self) -> None:
        """End the calls of clients whose certificate has expired or left the roster."""
        if self.roster is None:
            return
        if edited := self.roster.edited():
            self._available = None
            self.roster.refresh()
        now = datetime.now(UTC)
        for connection in self._open:
            assert connection.certificate is not None
            doubtful = edited or connection.certificate.not_valid_after_utc < now
            if doubtful and (reason := self.roster.refusal(connection.name, connection.certificate)):
                connection.dismiss(reason, grpc.StatusCode.PERMISSION_DENIED)
                self.waiting.pop(connection.name, None)
                for client in [each for each in self.clients.values() if each.connection is connection]:
                    self.leave(client, connection, NoReply(reason, by_absence=True))

    def _note_arrival(self, name: str, stage: str, logged: bool = True) -> bool:
        self._changed.set()
        if (name, stage) in self._logged:
            return False
        self._logged.add((name, stage))
        self.last_arrival = asyncio.get_running_loop().time()
        if logged:
            log.info("client %s %s", name, stage)
        return True

    async def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        now = asyncio.get_running_loop().time
        limit = now() + seconds
        while not condition() and now() < limit:
            await self.next_change(limit - now())
        return condition()

    async def next_change(self, seconds: float) -> bool:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        self.raise_if_interrupted()
        return self._changed.is_set()

    def no_quorum(self, count: int, seconds: float | None) -> RunError:
        """`seconds` is how long it waited in vain, if anyone could still have come."""
        absent = self.absent([client.name for client in self._responsive()] if self.job else self.waiting)
        problem = f"{count} client(s) {'are connected and answering' if seconds else 'can take part'}"
        problem = "no site has answered" if self.query else f"{problem}, and server.quorum is {self.quorum}"
        return RunError(
            f"{f'after {seconds:g} s (deployment.patience), ' if seconds else ''}{problem}"
            f"{f'. Missing: {listed(absent)}' if absent else ''}{self.attendance.reasons()}"
        )
