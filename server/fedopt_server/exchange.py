"""Tasks down and replies up, for one client that has joined."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass

from fedopt.core.text import printable
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import ProtocolError, unpack
from fedopt.transport.stream import Stream, StreamClosed, declared_tensors
from fedopt_server.assignments import Assignment, NoReply, transfer_slot
from fedopt_server.clients import Connection, RemoteClient, RunEnd
from fedopt_server.connections import Connections


@dataclass
class TaskExchange:
    _stream: Stream[pb.Up]
    _client: RemoteClient
    _connection: Connection
    _connections: Connections
    _largest_reply: int  # bytes
    _send_end: Callable[[RunEnd], Awaitable[None]]

    async def run(self) -> None:
        """Until either direction ends."""
        directions = [asyncio.create_task(self._send_all()), asyncio.create_task(self._receive_all())]
        no_reply = None
        try:
            await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
            errors = [direction.exception() for direction in directions if direction.done()]
            for error in filter(None, errors):
                if isinstance(error, ProtocolError):
                    no_reply = NoReply(printable(str(error)), by_absence=True)
                raise error
        finally:
            for direction in directions:
                direction.cancel()
                direction.add_done_callback(lambda task: task.cancelled() or task.exception())
            self._connections.leave(self._client, self._connection, no_reply)

    async def _send_all(self) -> None:
        while not isinstance(item := await self._connection.outbox.get(), RunEnd):
            await (self._send_assignment(item) if isinstance(item, Assignment) else self._stream.send(item))
        await self._send_end(item)

    async def _send_assignment(self, assignment: Assignment) -> None:
        slots = self._connections.downloads
        async with transfer_slot(slots) if assignment.header.wait_for_turn else nullcontext():
            if assignment.payload is not None:
                self._connections.traffic["bytes_down"] += assignment.payload.size
                await self._stream.send(pb.Down(task=assignment.header), assignment.payload)

    async def _receive_all(self) -> None:
        while True:
            message = await self._stream.receive("offer", "result", "idle")
            if not message.HasField("offer"):
                await self._receive_reply(message)
                continue
            if self._client.assignment is not None:
                await self._client.assignment.wait_for_buffer()
            async with transfer_slot(self._connections.uploads):
                self._connection.outbox.put_nowait(pb.Down(turn=pb.Turn()))
                await self._receive_reply(await self._stream.receive("result", "idle"))

    async def _receive_reply(self, message: pb.Up) -> None:
        assignment, result = self._client.assignment, message.result
        if message.HasField("idle"):
            self._connections.caught_up(self._client)
        elif assignment is None or assignment.reply is None or assignment.header.ticket != result.ticket:
            _, size = declared_tensors(message, self._largest_reply)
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
