"""Who is connected, and what each has been asked to do. It changes only on the network thread."""

from __future__ import annotations

import asyncio
import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

import grpc

from fedopt.config.schema import Config
from fedopt.core.errors import RunError
from fedopt.data.sites import Summary
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.addresses import MOST_LISTED, listed
from fedopt.transport.server_setup import site_source
from fedopt_server.assignments import Assignment, NoReply
from fedopt_server.clients import Connection, JobSpec, RemoteClient, RunEnd
from fedopt_server.registry import ClientRegistry
from fedopt_server.roster import Roster

log = logging.getLogger(__name__)

FIRST_PATIENCE = 600  # seconds, at least, for the first quorum: people start sites by hand
LEAST_PATIENCE = 30  # time enough for a client to restart
BRIEF_GATHERING = 15
LOST = NoReply("its connection was lost", by_absence=True)


class Connections:
    def __init__(self, config: Config, registry: ClientRegistry, roster: Roster | None) -> None:
        self.config, self.registry, self.roster = config, registry, roster
        self.job: JobSpec | None = None
        self.end: RunEnd | None = None
        # A resumed run checks its settings first, or a mistake in them would send its clients away.
        self.accepting = not registry.population
        self.progress = asyncio.Event()  # wakes calls that wait for one of the three above, or for a notice
        known = filter(None, (config.deployment.clients, self.admitted))
        # Provisional, until `open` brings the run's own.
        self.quorum = config.server.deployed_quorum(min(known, default=config.server.clients_per_round or 1))
        self.joined: set[str] = set()  # since the server started
        self.waiting: dict[str, Summary] = {}  # sites that came before there was a job spec
        self.clients: dict[int, RemoteClient] = {}
        self.traffic = Counter(bytes_up=0, bytes_down=0)
        self._available: list[RemoteClient] | None = None  # cached until a client joins, leaves or is late
        self._calls: Counter[str] = Counter()  # open ones, by name
        self._open: set[Connection] = set()
        self._incompatible: dict[str, pb.Down] = {}  # the notice of each client that could not join
        self._logged: set[tuple[str, str]] = set()
        self._told_of_end: set[str] = set()
        self._changed = asyncio.Event()
        self._last_arrival = 0.0
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def admitted(self) -> int | None:
        return len(self.roster.entries) if self.roster else None

    @property
    def expected(self) -> int | None:
        return self.config.deployment.clients or self.admitted

    @property
    def patience(self) -> float:
        return self.config.deployment.patience or max(self.config.server.deadline, LEAST_PATIENCE)

    def call_began(self, name: str, connection: Connection) -> None:
        self._calls[name] += 1
        self._open.add(connection)
        for other, notice in self._incompatible.items():
            if other != name and other not in self.waiting and other not in self.joined:
                connection.outbox.put_nowait(notice)

    def call_ended(self, name: str, connection: Connection, told_of_end: bool) -> None:
        self._open.remove(connection)
        self._calls -= Counter([name])
        if told_of_end:
            self._told_of_end.add(name)
        if name not in self._calls:
            self.waiting.pop(name, None)
            self._release(name)
        self._changed.set()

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
        if self.roster is not None:
            return sorted(self.roster.entries.keys() - present)
        absent = sorted((self.registry.numbers.keys() | self._incompatible.keys()) - set(present))
        if site_source(self.config) is None:
            taken = {*self.registry.numbers.values(), *self.clients}
            return absent + [f"partition {n}" for n in range(self.registry.population) if n not in taken]
        unknown = (self.config.deployment.clients or 0) - len(absent) - len(present)
        return [*absent, f"{unknown} site(s) that never connected"] if unknown > 0 else absent

    def arrive(self, name: str, summary: Summary) -> None:
        self.waiting[name] = summary
        self._note_arrival(name, "is waiting")

    def join(self, name: str, number: int, ready: pb.Ready, connection: Connection) -> RemoteClient:
        self._available = None
        self.joined.add(name)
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

    async def open(self, job: JobSpec, quorum: int) -> None:
        self.job, self.quorum, self.accepting = job, quorum, True
        self._notify_calls()

    async def gather_sites(self, expected: int | None) -> dict[str, Summary]:
        self.accepting = True
        self._notify_calls()
        enough = expected or self.config.server.clients_per_round or 1
        await self._gather(self.waiting.__len__, expected, enough)
        return dict(self.waiting)

    async def gather_clients(self, expected: int, enough: int) -> None:
        await self._gather(self.clients.__len__, expected, enough)

    async def available(self, seconds: float) -> list[RemoteClient]:
        """The clients that can take a task, in order. It waits up to `seconds` for a quorum of them."""
        self.enforce_roster()
        if len(self._responsive()) < (quorum := self.quorum):
            if not any(client.late for client in self.clients.values()):
                log.info("waiting up to %.0f s for a quorum of %d client(s)", seconds, quorum)
            if not await self._until(lambda: len(self._responsive()) >= quorum, seconds):
                raise self._no_quorum(len(self._responsive()), self.patience)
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
        if self._deadline is not None:
            self._deadline.cancel()
        for assignment in assignments:
            if (client := self.clients.get(assignment.client)) is None:
                assignment.close(LOST)
                continue
            client.assignment = assignment
            if client.connection is not None:
                client.connection.outbox.put_nowait(assignment)
        seconds = self.config.server.deadline
        self._deadline = asyncio.get_running_loop().call_later(seconds, self._expire, assignments)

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
            self._available = None
            self.roster.refresh()
            for client in list(self.clients.values()):
                name, connection = client.name, client.connection
                if connection and not self.roster.admits(name, connection.fingerprint):
                    connection.dismiss(f"{name} has left the roster", grpc.StatusCode.PERMISSION_DENIED)
                    self.leave(client, connection, NoReply("it has left the roster", by_absence=True))

    def _note_arrival(self, name: str, stage: str) -> bool:
        self._changed.set()
        if (name, stage) in self._logged:
            return False
        self._logged.add((name, stage))
        self._last_arrival = asyncio.get_running_loop().time()
        log.info("client %s %s", name, stage)
        return True

    async def _gather(self, present: Callable[[], int], expected: int | None, enough: int) -> None:
        """Wait until `expected` clients are present, or a quorum is and none has arrived for a while.

        That while is brief once `enough` are present.
        """
        settings, quorum, now = self.config.deployment, self.quorum, asyncio.get_running_loop().time
        patience = settings.patience or max(self.patience, FIRST_PATIENCE)
        started, logged = now(), None
        while (count := present()) < max(expected or float("inf"), quorum):
            pause = settings.gather
            if pause is None:
                brief = count >= max(enough, len(self._calls))
                pause = BRIEF_GATHERING if brief else max(BRIEF_GATHERING, self.config.server.deadline)
            left = (self._last_arrival + pause if count >= quorum else started + patience) - now()
            if left <= 0:
                if count < quorum:
                    raise self._no_quorum(count, patience)
                return
            if not await self._next_change(min(left, BRIEF_GATHERING)) and left > 2 * BRIEF_GATHERING:
                if logged != count and count >= quorum:
                    log.info(
                        "%d client(s) are here; waiting up to %.0f s for the rest (deployment.gather)",
                        count,
                        left - BRIEF_GATHERING,
                    )
                logged = count

    async def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        now = asyncio.get_running_loop().time
        limit = now() + seconds
        while not condition() and now() < limit:
            await self._next_change(limit - now())
        return condition()

    async def _next_change(self, seconds: float) -> bool:
        self._changed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._changed.wait()
        return self._changed.is_set()

    def _no_quorum(self, count: int, seconds: float) -> RunError:
        absent = self.absent([client.name for client in self._responsive()] if self.job else self.waiting)
        return RunError(
            f"after {seconds:g} s (deployment.patience), {count} client(s) are connected and answering, "
            f"and server.quorum is {self.quorum}{f'. Missing: {listed(absent)}' if absent else ''}"
        )
