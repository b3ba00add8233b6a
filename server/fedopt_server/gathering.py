"""How long a study waits for its clients before it starts. These run on the network thread."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable

from fedopt.transport.queries import QueryAnswer
from fedopt.transport.server_setup import Introduction
from fedopt_server.connections import Connections

log = logging.getLogger(__name__)

FIRST_PATIENCE = 600  # seconds, at least, for the first quorum: people start sites by hand
BRIEF_GATHERING = 15
CALLING_SECONDS = 2  # in which every client that is running has found a new server


async def gather_answers(connections: Connections) -> dict[str, QueryAnswer | str]:
    """Each site's answer to the query, or why there is none."""
    await connections.accept()
    answers, attendance = connections.answers, connections.attendance
    await _gather(connections, answers.__len__, attendance.expected, 1)
    names = sorted({*(attendance.invited or ()), *attendance.called})
    return {name: answers.get(name) or attendance.refusals.get(name, "it did not answer") for name in names}


async def gather_sites(connections: Connections, expected: int | None) -> dict[str, Introduction]:
    await connections.accept()
    enough = expected or connections.config.server.clients_per_round or 1
    await _gather(connections, connections.waiting.__len__, expected, enough)
    return dict(connections.waiting)


async def gather_clients(connections: Connections, expected: int, enough: int) -> None:
    await _gather(connections, connections.clients.__len__, expected, enough)


async def _gather(
    connections: Connections, present: Callable[[], int], expected: int | None, enough: int
) -> None:
    """Wait until `expected` clients are present, or a quorum is and none has arrived for a while.

    That while is brief once `enough` are present. Nobody waits for a client that has declined.
    """
    settings, quorum, now = connections.config.deployment, connections.quorum, asyncio.get_running_loop().time
    patience = settings.patience or max(connections.patience, FIRST_PATIENCE)
    attendance, started, logged = connections.attendance, now(), None
    connections.raise_if_interrupted()
    while (count := present()) < max(expected or float("inf"), quorum):
        possible = attendance.still_expected(max(expected, quorum)) if expected else float("inf")
        pause = settings.gather
        if count >= possible:  # all are heard from, unless a client that the study did not name is coming
            limit = connections.last_arrival + (CALLING_SECONDS if attendance.invited is None else 0)
        elif count >= quorum:
            if pause is None:
                calling = list(filter(connections.is_calling, attendance.called - attendance.declined))
                brief = count >= max(min(enough, possible), len(calling))
                pause = BRIEF_GATHERING if brief else max(BRIEF_GATHERING, connections.config.server.deadline)
            limit = connections.last_arrival + pause
        else:
            limit = started + patience
        if (left := limit - now()) <= 0:
            if count < quorum:
                raise connections.no_quorum(count, None if count >= possible else patience)
            return
        if not await connections.next_change(min(left, BRIEF_GATHERING)) and left > 2 * BRIEF_GATHERING:
            if logged != count and count >= quorum:
                log.info(
                    "%d client(s) are here; waiting up to %.0f s for the rest (deployment.gather)",
                    count,
                    left - BRIEF_GATHERING,
                )
            logged = count
