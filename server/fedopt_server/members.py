"""What the server holds for each client, and what it tells one at joining and at the end."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

import grpc

from fedopt.transport import federation_pb2 as pb
from fedopt.transport.stream import Parcel
from fedopt_server.jobs import Job
from fedopt_server.seating import Seating


class Refusal(Exception):
    def __init__(self, code: grpc.StatusCode, reason: str) -> None:
        super().__init__(reason)
        self.code = code


@dataclass(frozen=True)
class Terms:
    """What a joining client is told and checked against, once the server has its model."""

    description: str
    signature: str
    frozen: Parcel
    frozen_digest: bytes
    largest_reply: int
    seating: Seating


@dataclass(frozen=True)
class Ending:
    error: BaseException | None = None
    model: Parcel | None = None
    counted: Mapping[int, int] = field(default_factory=dict)  # the last round of each client


@dataclass(eq=False)
class Link:
    """One call of a client."""

    fingerprint: str | None
    wants_model: bool
    outbox: asyncio.Queue[Job | Ending | pb.Down] = field(default_factory=asyncio.Queue)
    dismissed: asyncio.Future[Refusal] = field(default_factory=asyncio.Future)

    def dismiss(self, code: grpc.StatusCode, reason: str) -> None:
        if not self.dismissed.done():
            self.dismissed.set_result(Refusal(code, reason))


@dataclass
class Member:
    """A client that is connected, or was so within the grace period."""

    name: str
    number: int
    has_test: bool = False
    link: Link | None = None
    job: Job | None = None
    behind: bool = False  # it missed a deadline and has not been heard from since
    absence: asyncio.TimerHandle | None = None
