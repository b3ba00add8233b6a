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
from fedopt.transport.host import site_source
from fedopt_server.jobs import Job, Missed
from fedopt_server.members import Ending, Link, Member, Terms
from fedopt_server.roster import Roster
from fedopt_server.seating import Record

log = logging.getLogger(__name__)

FIRST_PATIENCE = 600  # seconds, at least, for the first quorum: people start sites by hand
LEAST_PATIENCE = 30  # time enough for a client to restart
BRIEF_GATHERING = 15
LOST = Missed("its connection was lost", by_absence=True)


class Hub:
    def __init__(self, config: Config, record: Record, roster: Roster | None) -> None:
        self.config, self.record, self.roster = config, record, roster
        self.terms: Terms | None = None
        self.ending: Ending | None = None
        # A resumed run checks its settings first, or a slip in them would send its clients away.
        self.welcoming = not record.population
        self.news = asyncio.Event()  # wakes the calls that wait for one of the three above, or for a notice
        known = filter(None, (config.deployment.clients, len(roster.entries) if roster else None))
        # Until there are terms, which have the run's own.
        self.quorum = config.server.deployed_quorum(min(known, default=config.server.clients_per_round or 1))
        self.joined: set[str] = set()  # at any time
        self.waiting: dict[str, Summary] = {}  # sites that have come before there are terms
        self.members: dict[int, Member] = {}
        self.traffic = Counter(bytes_up=0, bytes_down=0)
        self._available: list[Member] | None = None  # the last answer, until a member comes, goes or lags
        self._calls: Counter[str] = Counter()
        self._links: set[Link] = set()
        self._unfit: dict[str, pb.Down] = {}  # the notice of each client that could not join
        self._seen: set[tuple[str, str]] = set()
        self._told: set[str] = set()
        self._changed = asyncio.Event()
        self._last_arrival = 0.0
        self._deadline: asyncio.TimerHandle | None = None

    @property
    def patience(self) -> float:
        return self.config.deployment.patience or max(self.config.server.deadline, LEAST_PATIENCE)

    def call_began(self, name: str, link: Link) -> None:
        self._calls[name] += 1
        self._links.add(link)
        for other, notice in self._unfit.items():
            if other != name and other not in self.waiting and other not in self.joined:
                link.outbox.put_nowait(notice)

    def call_ended(self, name: str, link: Link, told_of_end: bool) -> None:
        self._links.remove(link)
        self._calls -= Counter([name])
        if told_of_end:
            self._told.add(name)
        if name not in self._calls:
            self.waiting.pop(name, None)
            self._release(name)
        self._changed.set()

    def report_unfit(self, name: str) -> None:
        """The others learn who is missing, but not why."""
        if name not in self._unfit and len(self._unfit) < MOST_LISTED:
            text = f"client {name} cannot take part as it is; the server's log has the reason"
            self._unfit[name] = notice = pb.Down(notice=pb.Notice(text=text))
            for link in self._links:
                link.outbox.put_nowait(notice)
            self._announce()

    def all_but(self, present: Collection[str]) -> list[str]:
        """The clients that the run expects, less these."""
        if self.roster is not None:
            return sorted(self.roster.entries.keys() - present)
        absent = sorted((self.record.numbers.keys() | self._unfit.keys()) - set(present))
        if site_source(self.config) is None:
            taken = {*self.record.numbers.values(), *self.members}
            return absent + [f"partition {n}" for n in range(self.record.population) if n not in taken]
        unknown = (self.config.deployment.clients or 0) - len(absent) - len(present)
        return [*absent, f"{unknown} site(s) that never connected"] if unknown > 0 else absent

    def arrive(self, name: str, summary: Summary) -> None:
        self.waiting[name] = summary
        self._note_arrival(name, "is waiting")

    def join(self, name: str, number: int, ready: pb.Ready, link: Link) -> Member:
        self._available = None
        self.joined.add(name)
        member = self.members.setdefault(number, Member(name, number))
        if member.link is not None:
            member.link.dismiss(grpc.StatusCode.ALREADY_EXISTS, f"another process has joined as {name}")
        elif member.absence is not None:
            member.absence.cancel()
        elif not self._note_arrival(name, "has joined"):
            log.info("client %s is back", name)
        member.link, member.has_test, member.behind = link, ready.has_test, False
        if (job := member.job) is not None and job.reply is not None:
            held = job.order.ticket == ready.holding
            resumed = pb.Task(ticket=ready.holding, resumed=True)
            link.outbox.put_nowait(pb.Down(task=resumed) if held else job)
        if self.ending is not None:
            link.outbox.put_nowait(self.ending)
        self._changed.set()
        return member

    def leave(self, member: Member, link: Link, missed: Missed | None = None) -> None:
        """With `missed`, it is out at once. Otherwise its connection may only have been cut."""
        if member.link is link:
            member.link = None
            if missed is not None:
                self._remove(member, missed)
            else:
                grace = self.config.deployment.grace
                member.absence = asyncio.get_running_loop().call_later(grace, self._give_up, member)

    def caught_up(self, member: Member) -> None:
        member.behind, self._available = False, None
        self._changed.set()

    async def open(self, terms: Terms, quorum: int) -> None:
        self.terms, self.quorum, self.welcoming = terms, quorum, True
        self._announce()

    async def gather_sites(self, expected: int | None) -> dict[str, Summary]:
        self.welcoming = True
        self._announce()
        enough = expected or self.config.server.clients_per_round or 1
        await self._gather(self.waiting.__len__, expected, enough)
        return dict(self.waiting)

    async def gather_members(self, expected: int, enough: int) -> None:
        await self._gather(self.members.__len__, expected, enough)

    async def available(self, seconds: float) -> list[Member]:
        """Those who can take a task, in order, as soon as they are a quorum."""
        assert self.terms is not None
        self.enforce_roster()
        quorum = self.quorum
        if len(self._free()) < quorum:
            if not any(member.behind for member in self.members.values()):
                log.info("waiting up to %.0f s for a quorum of %d client(s)", seconds, quorum)
            if not await self._until(lambda: len(self._free()) >= quorum, seconds):
                raise self._no_quorum(len(self._free()), self.patience)
        free = self._free()
        for member in free:
            self.terms.seating.confirm(member.name)
        self._available = free
        return free

    def still_available(self) -> list[Member] | None:
        """The last answer of `available`, if it stands. Any thread may ask, which spares it a hand-over."""
        return None if self.roster is not None and self.roster.edited() else self._available

    async def testers(self) -> list[int]:
        return [m.number for m in self._free() if m.has_test and m.name in self.record.numbers]

    def assign(self, jobs: Sequence[Job]) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
        for job in jobs:
            if (member := self.members.get(job.client)) is None:
                job.close(LOST)
                continue
            member.job = job
            if member.link is not None:
                member.link.outbox.put_nowait(job)
        self._deadline = asyncio.get_running_loop().call_later(
            self.config.server.deadline, self._expire, jobs
        )

    async def finish(self, ending: Ending, absent: Collection[str], seconds: float) -> None:
        """Tell every client that the run is over, and wait for those that are on their way back."""
        self.ending = ending
        self._announce()
        awaited = {*absent, *self._calls, *(member.name for member in self.members.values())}
        for member in self.members.values():
            if member.link is not None:
                member.link.outbox.put_nowait(ending)
        await self._until(lambda: awaited <= self._told, seconds)
        await self._until(
            lambda: not any(m.link and m.link.wants_model for m in self._free()), self.config.server.deadline
        )

    def _announce(self) -> None:
        self.news.set()
        self.news.clear()

    def _free(self) -> list[Member]:
        return [member for _, member in sorted(self.members.items()) if not member.behind]

    def _expire(self, jobs: Sequence[Job]) -> None:
        for job in jobs:
            if job.reply is not None:
                member = self.members[job.client]
                member.behind, self._available = True, None
                if member.link is not None:
                    member.link.outbox.put_nowait(pb.Down(withdraw=pb.Withdraw()))
                job.close(Missed(f"it missed the deadline of {self.config.server.deadline:g} s", True))

    def _give_up(self, member: Member) -> None:
        if self.ending is None:
            log.info("client %s has gone", member.name)
        self._remove(member, LOST)

    def _remove(self, member: Member, missed: Missed) -> None:
        self._available = None
        del self.members[member.number]
        if member.job is not None:
            member.job.close(missed)
        if member.name not in self._calls:
            self._release(member.name)
        self._changed.set()

    def _release(self, name: str) -> None:
        if self.terms is not None and all(member.name != name for member in self.members.values()):
            self.terms.seating.release(name)

    def enforce_roster(self) -> None:
        if self.roster is not None and self.roster.edited():
            self._available = None
            self.roster.refresh()
            for member in list(self.members.values()):
                if (link := member.link) and not self.roster.admits(member.name, link.fingerprint):
                    link.dismiss(grpc.StatusCode.PERMISSION_DENIED, f"{member.name} has left the roster")
                    self.leave(member, link, Missed("it has left the roster", by_absence=True))

    def _note_arrival(self, name: str, stage: str) -> bool:
        self._changed.set()
        if (name, stage) in self._seen:
            return False
        self._seen.add((name, stage))
        self._last_arrival = asyncio.get_running_loop().time()
        log.info("client %s %s", name, stage)
        return True

    async def _gather(self, present: Callable[[], int], expected: int | None, enough: int) -> None:
        """Until all have come, or a quorum has and no other for a while: a brief one, once `enough` have."""
        settings, quorum, now = self.config.deployment, self.quorum, asyncio.get_running_loop().time
        patience = settings.patience or max(self.patience, FIRST_PATIENCE)
        started, announced = now(), None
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
                if announced != count and count >= quorum:
                    log.info(
                        "%d client(s) are here; waiting up to %.0f s for the rest (deployment.gather)",
                        count,
                        left - BRIEF_GATHERING,
                    )
                announced = count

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
        absent = self.all_but([member.name for member in self._free()] if self.terms else self.waiting)
        return RunError(
            f"after {seconds:g} s (deployment.patience), {count} client(s) are connected and answering, "
            f"and server.quorum is {self.quorum}{f'. Missing: {listed(absent)}' if absent else ''}"
        )
