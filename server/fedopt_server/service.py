"""One client's call, from its Hello to the end of the run. No message can do more than end its own call."""

from __future__ import annotations

import asyncio
import json
import logging
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, cast

import grpc
from cryptography import x509

from fedopt.core.errors import WriteError, describe
from fedopt.core.text import printable
from fedopt.data.sites import Summary
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.addresses import NAME_RULE, is_name
from fedopt.transport.audit import ANSWERS
from fedopt.transport.codec import ProtocolError
from fedopt.transport.contents import METRIC_SUMS_BYTES, read_object, signature_difference, version_difference
from fedopt.transport.credentials import common_name
from fedopt.transport.participant import wrong_kind_of_client
from fedopt.transport.queries import QueryAnswer
from fedopt.transport.server_setup import (
    Introduction,
    public_failure,
    site_source,
    wants_counts,
    wants_summaries,
)
from fedopt.transport.stream import PROTOCOL, Payload, Stream, StreamClosed
from fedopt_server.assignments import transfer_slot
from fedopt_server.clients import (
    INCOMPATIBLE,
    Connection,
    DeclinedError,
    JobSpec,
    RefusedError,
    RemoteClient,
    RunEnd,
    StudyStopped,
)
from fedopt_server.connections import Connections
from fedopt_server.exchange import TaskExchange

log = logging.getLogger(__name__)

HELLO_SECONDS = 60
NOT_INVITED = "this study does not invite it (deployment.sites)"


class Service:
    def __init__(self, connections: Connections) -> None:
        self.connections = connections
        self.source, query = site_source(connections.config), connections.query
        self.request = Payload(query.tensors) if query else None

    async def join(self, _: object, context: Any) -> None:
        call = CallHandler(self, context)
        try:
            await call.run()
        except (StreamClosed, grpc.aio.BaseError, asyncio.InvalidStateError):
            pass
        except WriteError as error:  # nothing goes on that the audit log does not show
            self.connections.interrupt(error)
        except (RefusedError, ProtocolError) as error:
            code = error.code if isinstance(error, RefusedError) else grpc.StatusCode.INVALID_ARGUMENT
            with suppress(WriteError):
                call.report_refusal(error)
            await context.abort(code, printable(str(error)))


class CallHandler:
    def __init__(self, service: Service, context: Any) -> None:
        self._service, self._connections, self._context = service, service.connections, context
        self._stream = Stream(pb.Up, context.read, self._write)
        self._hello = pb.Hello()
        self.name = ""  # once its certificate has proved it
        self._joined = self._told_of_end = False

    async def run(self) -> None:
        try:
            async with asyncio.timeout(HELLO_SECONDS):
                hello = self._hello = (await self._stream.receive("hello")).hello
        except TimeoutError:
            raise ProtocolError("no Hello came") from None
        certificate, connections = self._identify(), self._connections
        if hello.dry_run:
            await self._show_study()
            return
        has_model = connections.end is not None and hello.saved == connections.registry.run
        connection = Connection(self.name, certificate, hello.wants_model and not has_model)
        connections.call_began(connection)
        try:
            async with connection.scope.open():
                await self._serve(connection)
        finally:
            connections.call_ended(connection, self._told_of_end)

    def report_refusal(self, error: RefusedError | ProtocolError) -> None:
        """To the log, the audit log and the status. A client that keeps calling is reported once."""
        connections, name, reason = self._connections, self.name, printable(str(error))
        code = error.code if isinstance(error, RefusedError) else None
        if self._hello.dry_run or (self._joined and connections.config.hides_clients and code is None):
            return  # the second would show who was sampled
        incompatible, own = code == INCOMPATIBLE and bool(name), isinstance(error, DeclinedError)
        final = incompatible and (
            self._hello.stays or bool(connections.query) or getattr(error, "final", False)
        )
        if name and code != grpc.StatusCode.ALREADY_EXISTS and not connections.refuse(name, reason, final):
            return
        if incompatible and not connections.attendance.invites(name):
            log.info("client %s is not invited", name)
        elif incompatible:
            log.warning("client %s cannot take part: %s", name, reason)
            connections.report_incompatible(name)
        else:
            log.warning("refused %s: %s", name or self._context.peer(), reason)
        connections.audit.record(
            "refused", client=name or None, by="client" if own else "server", reason=reason
        )

    def _identify(self) -> x509.Certificate | None:
        """Set the client's name, and return its certificate."""
        hello, roster, certificate = self._hello, self._connections.roster, None
        if hello.protocol != PROTOCOL:
            raise RefusedError(version_difference(PROTOCOL, hello.protocol))
        if not is_name(hello.name):
            raise RefusedError(f"--name: {NAME_RULE}")
        if roster is not None:
            certificate = x509.load_pem_x509_certificate(self._context.auth_context()["x509_pem_cert"][0])
            if (name := common_name(certificate)) != hello.name:
                reason = f"the certificate is that of {name}, and the client calls itself {hello.name}"
                raise RefusedError(reason, grpc.StatusCode.PERMISSION_DENIED)
        self.name = hello.name
        if roster is not None and certificate is not None:
            self._connections.enforce_roster()
            if refusal := roster.refusal(self.name, certificate):
                raise RefusedError(refusal, grpc.StatusCode.PERMISSION_DENIED)
        return certificate

    async def _serve(self, connection: Connection) -> None:
        try:
            if (client := await self._admit(connection)) is not None:
                send_end = partial(self._send_end, number=client.number, with_model=connection.wants_model)
                largest = self._job.largest_reply
                await TaskExchange(
                    self._stream, client, connection, self._connections, largest, send_end
                ).run()
                return
        except RefusedError as error:
            if not (self._hello.stays and error.code == INCOMPATIBLE):
                raise
            # It waits here for the study's end, or it would call again every second.
            self.report_refusal(error)
            if not isinstance(error, DeclinedError):
                await self._stream.send(pb.Down(exclusion=pb.Exclusion(reason=printable(str(error)))))
        while (end := self._connections.end) is None:
            await self._connections.progress.wait()
        await self._send_end(end, self._connections.registry.numbers.get(self.name))

    async def _wait_for_start(self) -> None:
        connections = self._connections
        if not connections.attendance.invites(self.name):
            raise RefusedError(NOT_INVITED)
        if mismatch := wrong_kind_of_client(self._service.source is not None, self._partition):
            raise RefusedError(mismatch)
        while not (connections.accepting or connections.end):
            await connections.progress.wait()

    async def _welcome(self) -> pb.Welcome:
        connections, query = self._connections, self._connections.query
        welcome = pb.Welcome(
            run=connections.registry.run, kind=connections.kind, settings=connections.settings
        )
        if query is not None:
            welcome.request = json.dumps(query.request)
        elif connections.job is None:
            welcome.wants_summary = wants_summaries(connections.config)
            welcome.wants_count = wants_counts(connections.config)
        async with transfer_slot(self._connections.downloads) if query else nullcontext():
            await self._stream.send(pb.Down(welcome=welcome), self._service.request)
        return welcome

    async def _show_study(self) -> None:
        """To a dry run, which neither counts as a client nor displaces one of its name."""
        connections = self._connections
        await self._wait_for_start()
        log.info("client %s makes a dry run", self.name)
        connections.audit.record("dry run", client=self.name)
        await self._welcome()
        if connections.job is None:
            await self._stream.send(pb.Down(finish=pb.Finish(run=connections.registry.run)))
        else:
            number = self._partition or connections.registry.numbers.get(self.name, 0)
            await self._stream.send(pb.Down(plan=pb.Plan(description=self._job.description, number=number)))

    async def _admit(self, connection: Connection) -> RemoteClient | None:
        """None if the client has nothing to do but hear of the end."""
        connections, stream, source = self._connections, self._stream, self._service.source
        await self._wait_for_start()
        if self._end_for(connection) or self.name in connections.answers:
            return None
        welcome = await self._welcome()
        if connections.query is not None:
            await self._receive_answer()
            return None
        answer = await self._unless_refused("summary")
        summary = self._summary(answer) if welcome.wants_summary else {}
        count = answer.summary.examples if welcome.wants_count else 0
        if content := summary | ({"examples": count} if count else {}):
            connections.audit.record("received", client=self.name, what="summary", content=content)
        if source is not None and connections.job is None:
            connections.arrive(self.name, Introduction(summary, count))
        while not (connections.job or connections.end):
            if connection.outbox.empty():
                await connections.progress.wait()
            else:  # a notice
                await stream.send(cast(pb.Down, connection.outbox.get_nowait()))
        if self._end_for(connection):
            return None
        job = self._job
        number = connections.registry.reserve(self.name, self._partition, job.may_grow)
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
        self._joined = True
        connections.audit.record("joined", client=self.name)
        return connections.join(self.name, number, ready, connection)

    async def _receive_answer(self) -> None:
        connections, message = self._connections, await self._unless_refused("answer")
        tensors = await self._stream.tensors(message, METRIC_SUMS_BYTES)
        try:
            content = read_object(message.answer.json)
        except ValueError as error:
            raise RefusedError(f"its answer is malformed: {error}") from None
        size = len(message.answer.json) + sum(tensor.nbytes for tensor in tensors.values())
        connections.audit.record("received", client=self.name, what=ANSWERS[connections.kind], bytes=size)
        connections.take_answer(self.name, QueryAnswer(content, tensors))

    async def _unless_refused(self, kind: str) -> pb.Up:
        if (message := await self._stream.receive(kind, "refusal")).HasField("refusal"):
            raise DeclinedError(message.refusal.reason, message.refusal.final)
        return message

    @property
    def _partition(self) -> int | None:
        return self._hello.partition if self._hello.HasField("partition") else None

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

    async def _send_end(self, end: RunEnd, number: int | None, with_model: bool = False) -> None:
        finish = pb.Finish(run=self._connections.registry.run, round=end.round)
        finish.accepted = 0 if number is None else end.accepted_rounds.get(number, 0)
        if isinstance(end.error, StudyStopped):
            finish.stopped = True
        elif end.error is not None:
            finish.failure = public_failure(self.name, end.error)
        if not with_model:
            await self._stream.send(pb.Down(finish=finish))
        else:
            async with transfer_slot(self._connections.downloads):
                await self._stream.send(pb.Down(finish=finish), end.model)
        self._told_of_end = True

    async def _write(self, frame: bytes) -> None:
        try:
            await self._context.write(frame)
        except grpc.aio.InternalError:
            raise StreamClosed from None
