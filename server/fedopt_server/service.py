"""One client's call, from its Hello to the end of the run. No message can do more than end its own call."""

from __future__ import annotations

import asyncio
import logging
from contextlib import nullcontext
from typing import Any, cast

import grpc
from cryptography import x509

from fedopt.core.errors import describe
from fedopt.core.text import printable
from fedopt.data.sites import Summary
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.addresses import NAME_RULE, is_name
from fedopt.transport.contents import read_object, signature_difference, version_difference
from fedopt.transport.credentials import common_name
from fedopt.transport.host import failure_for, site_source, wants_summaries
from fedopt.transport.participant import wrong_kind_of_client
from fedopt.transport.settings import shared_settings
from fedopt.transport.stream import PROTOCOL, Closed, ProtocolError, Stream, announced
from fedopt_server.hub import Hub
from fedopt_server.jobs import Job, Missed, Turns
from fedopt_server.members import Ending, Link, Member, Refusal, Terms
from fedopt_server.roster import fingerprint
from fedopt_server.seating import NoSeat

log = logging.getLogger(__name__)

HELLO_SECONDS = 60
UNFIT = grpc.StatusCode.FAILED_PRECONDITION


class Service:
    def __init__(self, hub: Hub) -> None:
        self.hub = hub
        self.source, self.settings = site_source(hub.config), shared_settings(hub.config)
        self.downloads, self.uploads = Turns(), Turns()

    async def join(self, _: object, context: Any) -> None:
        call = Call(self, context)
        try:
            await call.run()
        except (Closed, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass
        except (Refusal, ProtocolError) as error:
            reason = printable(str(error))
            code = error.code if isinstance(error, Refusal) else grpc.StatusCode.INVALID_ARGUMENT
            if code == UNFIT and call.name:
                log.warning("client %s cannot take part: %s", call.name, reason)
                self.hub.report_unfit(call.name)
            elif not (
                call.joined and self.hub.config.hides_clients
            ):  # a refused upload shows who was sampled
                log.warning("refused %s: %s", call.name or context.peer(), reason)
            await context.abort(code, reason)


class Call:
    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._hub, self._context = service, service.hub, context
        self._stream = Stream(pb.Up, context.read, self._write)
        self.name, self.joined = "", False
        self._told_of_end = False

    async def run(self) -> None:
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = (await self._stream.receive("hello")).hello
        except TimeoutError:
            raise ProtocolError("no Hello came") from None
        link = Link(self._identify(hello), hello.wants_model)
        self._hub.call_began(self.name, link)
        try:
            if (member := await self._admit(hello, link)) is not None:
                await self._work(member, link)
        finally:
            self._hub.call_ended(self.name, link, self._told_of_end)

    def _identify(self, hello: pb.Hello) -> str | None:
        """Set the client's name, and return its certificate's fingerprint."""
        if hello.protocol != PROTOCOL:
            raise Refusal(UNFIT, version_difference(PROTOCOL, hello.protocol))
        if not is_name(hello.name):
            raise Refusal(UNFIT, f"--name: {NAME_RULE}")
        proof = None
        if (roster := self._hub.roster) is not None:
            certificate = x509.load_pem_x509_certificate(self._context.auth_context()["x509_pem_cert"][0])
            name, proof = common_name(certificate), fingerprint(certificate)
            if name != hello.name:
                reason = f"the certificate is that of {name}, and the client calls itself {hello.name}"
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, reason)
            self._hub.enforce_roster()
            if not roster.admits(name, proof):
                reason = f"this certificate of {name} is not on the server's roster"
                raise Refusal(grpc.StatusCode.PERMISSION_DENIED, reason)
        self.name = hello.name
        return proof

    async def _admit(self, hello: pb.Hello, link: Link) -> Member | None:
        hub, stream, source = self._hub, self._stream, self._service.source
        partition = hello.partition if hello.HasField("partition") else None
        if mismatch := wrong_kind_of_client(source is not None, partition):
            raise Refusal(UNFIT, mismatch)
        while not (hub.welcoming or hub.ending):
            await hub.news.wait()
        if not self._over_for(link):
            asked = hub.terms is None and wants_summaries(hub.config)
            welcome = pb.Welcome(run=hub.record.run, settings=self._service.settings, wants_summary=asked)
            await stream.send(pb.Down(welcome=welcome))
            answer = await self._unless_refused("summary")
            summary = self._summary(answer) if asked else {}
            if source is not None and hub.terms is None:
                hub.arrive(self.name, summary)
            while not (hub.terms or hub.ending):
                await (
                    hub.news.wait()
                    if link.outbox.empty()
                    else stream.send(cast(pb.Down, link.outbox.get_nowait()))
                )
        if ending := self._over_for(link):
            await self._send_ending(ending, None)
            return None
        terms = self._terms
        try:
            number = terms.seating.claim(self.name, partition)
        except NoSeat as error:
            raise Refusal(UNFIT, str(error)) from None
        await stream.send(pb.Down(plan=pb.Plan(description=terms.description, number=number)))
        ready = (await self._unless_refused("ready")).ready
        try:
            difference = signature_difference(terms.signature, ready.signature)
        except ValueError as error:
            raise ProtocolError(f"the model's signature is malformed: {error}") from None
        if difference:
            raise Refusal(UNFIT, f"the models differ: {difference}")
        if ready.frozen_digest != terms.frozen_digest:
            await stream.send(pb.Down(frozen=pb.Frozen()), terms.frozen)
        self.joined = True
        return hub.join(self.name, number, ready, link)

    async def _unless_refused(self, kind: str) -> pb.Up:
        if (message := await self._stream.receive(kind, "refusal")).HasField("refusal"):
            raise Refusal(UNFIT, message.refusal.reason)
        return message

    def _over_for(self, link: Link) -> Ending | None:
        """A client that wants the final model has to join first."""
        ending = self._hub.ending
        return None if ending and ending.model and link.wants_model else ending

    @property
    def _terms(self) -> Terms:
        assert self._hub.terms is not None
        return self._hub.terms

    def _summary(self, message: pb.Up) -> Summary:
        assert self._service.source is not None
        try:
            summary = read_object(message.summary.json)
            self._service.source.check_summary(self.name, summary)
        except Exception as error:
            raise Refusal(UNFIT, f"the summary of its data is unusable: {describe(error)}") from None
        return summary

    async def _work(self, member: Member, link: Link) -> None:
        halves = [
            asyncio.create_task(self._send_all(member, link)),
            asyncio.create_task(self._receive_all(member, link)),
        ]
        missed = None
        try:
            endings: list[asyncio.Future[Any]] = [*halves, link.dismissed]
            await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            errors = [half.exception() for half in halves if half.done()]
            if link.dismissed.done():
                raise link.dismissed.result()
            for error in filter(None, errors):
                if isinstance(error, ProtocolError):
                    missed = Missed(printable(str(error)), by_absence=True)
                raise error
        finally:
            for half in halves:
                half.cancel()
                half.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._hub.leave(member, link, missed)

    async def _send_all(self, member: Member, link: Link) -> None:
        while not isinstance(item := await link.outbox.get(), Ending):
            await (self._send_job(item) if isinstance(item, Job) else self._stream.send(item))
        await self._send_ending(item, member.number if link.wants_model else None)

    async def _send_job(self, job: Job) -> None:
        async with self._service.downloads.one() if job.order.wait_for_turn else nullcontext():
            if job.parcel is not None:
                self._hub.traffic["bytes_down"] += job.parcel.size
                await self._stream.send(pb.Down(task=job.order), job.parcel)

    async def _send_ending(self, ending: Ending, recipient: int | None) -> None:
        """With the model, if there is a recipient."""
        failure = "" if ending.error is None else failure_for(self.name, ending.error)
        finish = pb.Finish(failure=failure, run=self._hub.record.run)
        if recipient is None:
            await self._stream.send(pb.Down(finish=finish))
        else:
            finish.memory = ending.counted.get(recipient, 0)
            async with self._service.downloads.one():
                await self._stream.send(pb.Down(finish=finish), ending.model)
        self._told_of_end = True

    async def _write(self, frame: bytes) -> None:
        try:
            await self._context.write(frame)
        except grpc.aio.InternalError:
            raise Closed from None

    async def _receive_all(self, member: Member, link: Link) -> None:
        while True:
            message = await self._stream.receive("offer", "result", "idle")
            if not message.HasField("offer"):
                await self._take(member, message)
                continue
            if member.job is not None:
                await member.job.wait_for_room()
            async with self._service.uploads.one():
                link.outbox.put_nowait(pb.Down(turn=pb.Turn()))
                await self._take(member, await self._stream.receive("result", "idle"))

    async def _take(self, member: Member, message: pb.Up) -> None:
        job = member.job
        if message.HasField("idle"):
            self._hub.caught_up(member)
        elif job is None or job.reply is None or job.order.ticket != message.result.ticket:
            _, size = announced(message, self._terms.largest_reply)
            async for _ in self._stream.chunks(size):  # late or repeated
                pass
        elif message.result.failure:
            job.close(Missed(printable(message.result.failure)))
        else:
            try:
                reply = await job.receive(self._stream, message)
            except Closed:
                raise
            except OSError as error:
                raise ProtocolError(f"the server cannot store its upload: {error.strerror}") from None
            self._hub.traffic["bytes_up"] += reply.size
            job.close(reply)
