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
from fedopt.transport.codec import ProtocolError, unpack
from fedopt.transport.contents import read_object, signature_difference, version_difference
from fedopt.transport.credentials import common_name
from fedopt.transport.participant import wrong_kind_of_client
from fedopt.transport.server_setup import public_failure, site_source, wants_summaries
from fedopt.transport.settings import shared_settings
from fedopt.transport.stream import PROTOCOL, Stream, StreamClosed, declared_tensors
from fedopt_server.assignments import TRANSFERS, Assignment, NoReply, transfer_slot
from fedopt_server.clients import INCOMPATIBLE, Connection, JobSpec, RefusedError, RemoteClient, RunEnd
from fedopt_server.connections import Connections
from fedopt_server.roster import fingerprint

log = logging.getLogger(__name__)

HELLO_SECONDS = 60


class Service:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.source, self.settings = site_source(connections.config), shared_settings(connections.config)
        self.downloads, self.uploads = asyncio.Semaphore(TRANSFERS), asyncio.Semaphore(TRANSFERS)

    async def join(self, _: object, context: Any) -> None:
        call = CallHandler(self, context)
        try:
            await call.run()
        except (StreamClosed, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass
        except (RefusedError, ProtocolError) as error:
            reason = printable(str(error))
            code = error.code if isinstance(error, RefusedError) else grpc.StatusCode.INVALID_ARGUMENT
            if code == INCOMPATIBLE and call.name:
                log.warning("client %s cannot take part: %s", call.name, reason)
                self.connections.report_incompatible(call.name)
            elif not (call.joined and self.connections.config.hides_clients):  # it shows who was sampled
                log.warning("refused %s: %s", call.name or context.peer(), reason)
            await context.abort(code, reason)


class CallHandler:
    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._connections, self._context = service, service.connections, context
        self._stream = Stream(pb.Up, context.read, self._write)
        self.name, self.joined = "", False
        self._told_of_end = False

    async def run(self) -> None:
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = (await self._stream.receive("hello")).hello
        except TimeoutError:
            raise ProtocolError("no Hello came") from None
        connection = Connection(self._identify(hello), hello.wants_model)
        self._connections.call_began(self.name, connection)
        try:
            if (client := await self._admit(hello, connection)) is not None:
                await self._exchange(client, connection)
        finally:
            self._connections.call_ended(self.name, connection, self._told_of_end)

    def _identify(self, hello: pb.Hello) -> str | None:
        """Set the client's name, and return its certificate's fingerprint."""
        if hello.protocol != PROTOCOL:
            raise RefusedError(version_difference(PROTOCOL, hello.protocol))
        if not is_name(hello.name):
            raise RefusedError(f"--name: {NAME_RULE}")
        digest = None
        if (roster := self._connections.roster) is not None:
            certificate = x509.load_pem_x509_certificate(self._context.auth_context()["x509_pem_cert"][0])
            name, digest = common_name(certificate), fingerprint(certificate)
            if name != hello.name:
                reason = f"the certificate is that of {name}, and the client calls itself {hello.name}"
                raise RefusedError(reason, grpc.StatusCode.PERMISSION_DENIED)
            self._connections.enforce_roster()
            if not roster.admits(name, digest):
                reason = f"this certificate of {name} is not on the server's roster"
                raise RefusedError(reason, grpc.StatusCode.PERMISSION_DENIED)
        self.name = hello.name
        return digest

    async def _admit(self, hello: pb.Hello, connection: Connection) -> RemoteClient | None:
        connections, stream, source = self._connections, self._stream, self._service.source
        partition = hello.partition if hello.HasField("partition") else None
        if mismatch := wrong_kind_of_client(source is not None, partition):
            raise RefusedError(mismatch)
        while not (connections.accepting or connections.end):
            await connections.progress.wait()
        if not self._end_for(connection):
            asked = connections.job is None and wants_summaries(connections.config)
            run, settings = connections.registry.run, self._service.settings
            await stream.send(pb.Down(welcome=pb.Welcome(run=run, settings=settings, wants_summary=asked)))
            answer = await self._unless_refused("summary")
            summary = self._summary(answer) if asked else {}
            if source is not None and connections.job is None:
                connections.arrive(self.name, summary)
            while not (connections.job or connections.end):
                if connection.outbox.empty():
                    await connections.progress.wait()
                else:  # a notice
                    await stream.send(cast(pb.Down, connection.outbox.get_nowait()))
        if end := self._end_for(connection):
            await self._send_end(end, None)
            return None
        job = self._job
        number = connections.registry.reserve(self.name, partition, job.may_grow)
        await stream.send(pb.Down(plan=pb.Plan(description=job.description, number=number)))
        ready = (await self._unless_refused("ready")).ready
        try:
            difference = signature_difference(job.signature, ready.signature)
        except ValueError as error:
            raise ProtocolError(f"the model's signature is malformed: {error}") from None
        if difference:
            raise RefusedError(f"the models differ: {difference}")
        if ready.frozen_digest != job.frozen_digest:
            await stream.send(pb.Down(frozen=pb.Frozen()), job.frozen)
        self.joined = True
        return connections.join(self.name, number, ready, connection)

    async def _unless_refused(self, kind: str) -> pb.Up:
        if (message := await self._stream.receive(kind, "refusal")).HasField("refusal"):
            raise RefusedError(message.refusal.reason)
        return message

    def _end_for(self, connection: Connection) -> RunEnd | None:
        """None while the run goes on, and for a client that must first join to get the final model."""
        end = self._connections.end
        return None if end and end.model and connection.wants_model else end

    @property
    def _job(self) -> JobSpec:
        assert self._connections.job is not None
        return self._connections.job

    def _summary(self, message: pb.Up) -> Summary:
        assert self._service.source is not None
        try:
            summary = read_object(message.summary.json)
            self._service.source.check_summary(self.name, summary)
        except Exception as error:
            raise RefusedError(f"the summary of its data is unusable: {describe(error)}") from None
        return summary

    async def _exchange(self, client: RemoteClient, connection: Connection) -> None:
        """Send tasks and receive replies, until either direction ends or the client is dismissed."""
        directions = [
            asyncio.create_task(self._send_all(client, connection)),
            asyncio.create_task(self._receive_all(client, connection)),
        ]
        no_reply = None
        try:
            awaited: list[asyncio.Future[Any]] = [*directions, connection.dismissed]
            await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
            errors = [direction.exception() for direction in directions if direction.done()]
            if connection.dismissed.done():
                raise connection.dismissed.result()
            for error in filter(None, errors):
                if isinstance(error, ProtocolError):
                    no_reply = NoReply(printable(str(error)), by_absence=True)
                raise error
        finally:
            for direction in directions:
                direction.cancel()
                direction.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._connections.leave(client, connection, no_reply)

    async def _send_all(self, client: RemoteClient, connection: Connection) -> None:
        while not isinstance(item := await connection.outbox.get(), RunEnd):
            await (self._send_assignment(item) if isinstance(item, Assignment) else self._stream.send(item))
        await self._send_end(item, client.number if connection.wants_model else None)

    async def _send_assignment(self, assignment: Assignment) -> None:
        slots = self._service.downloads
        async with transfer_slot(slots) if assignment.header.wait_for_turn else nullcontext():
            if assignment.payload is not None:
                self._connections.traffic["bytes_down"] += assignment.payload.size
                await self._stream.send(pb.Down(task=assignment.header), assignment.payload)

    async def _send_end(self, end: RunEnd, recipient: int | None) -> None:
        """The final model is sent too if `recipient`, the client's number, is given."""
        failure = "" if end.error is None else public_failure(self.name, end.error)
        finish = pb.Finish(failure=failure, run=self._connections.registry.run)
        if recipient is None:
            await self._stream.send(pb.Down(finish=finish))
        else:
            finish.memory = end.accepted_rounds.get(recipient, 0)
            async with transfer_slot(self._service.downloads):
                await self._stream.send(pb.Down(finish=finish), end.model)
        self._told_of_end = True

    async def _write(self, frame: bytes) -> None:
        try:
            await self._context.write(frame)
        except grpc.aio.InternalError:
            raise StreamClosed from None

    async def _receive_all(self, client: RemoteClient, connection: Connection) -> None:
        while True:
            message = await self._stream.receive("offer", "result", "idle")
            if not message.HasField("offer"):
                await self._receive_reply(client, message)
                continue
            if client.assignment is not None:
                await client.assignment.wait_for_buffer()
            async with transfer_slot(self._service.uploads):
                connection.outbox.put_nowait(pb.Down(turn=pb.Turn()))
                await self._receive_reply(client, await self._stream.receive("result", "idle"))

    async def _receive_reply(self, client: RemoteClient, message: pb.Up) -> None:
        assignment, result = client.assignment, message.result
        if message.HasField("idle"):
            self._connections.caught_up(client)
        elif assignment is None or assignment.reply is None or assignment.header.ticket != result.ticket:
            _, size = declared_tensors(message, self._job.largest_reply)
            async for _ in self._stream.chunks(size):  # late or repeated
                pass
        elif result.failure:
            assignment.close(NoReply(printable(result.failure)))
        else:
            specs, size = declared_tensors(message, assignment.largest_reply)
            try:
                packed = await assignment.receive(self._stream, size)
            except StreamClosed:
                raise
            except OSError as error:
                raise ProtocolError(f"the server cannot store its upload: {error.strerror}") from None
            self._connections.traffic["bytes_up"] += size
            assignment.close(unpack(specs, packed))
