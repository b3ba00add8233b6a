"""Messages and the tensors that follow them, over any pair of functions that carry frames of bytes."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import lru_cache
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from fedopt.core.messages import Tensors
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import ProtocolError, TensorSpec, pack, packed_size, specs_of, unpack

PROTOCOL = 3
SERVICE = "fedopt.v1.Federation"
CHUNK_BYTES = 1 << 20
LARGEST_UP, LARGEST_DOWN = 1 << 24, 1 << 26  # bytes of one message; a description may hold a tokenizer
MOST_TENSORS = 100_000
LARGEST_REQUEST = 1 << 34  # bytes of the tensors that come with a Welcome, when a client has no model yet
# For both ends. Pings keep a connection open through NAT, and find a peer that has vanished.
GRPC_OPTIONS = (
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)

# Protobuf would copy each chunk twice more in each direction. So the `data` field is encoded by hand, first
# in its frame and with a four-byte length. A frame in any other valid form is left to protobuf to parse.
_DATA_TAG = pb.Up.DATA_FIELD_NUMBER << 3 | 2
_DATA_START = 5
_SHIFTS = (0, 7, 14, 21)

Incoming = TypeVar("Incoming", pb.Up, pb.Down)


class StreamClosed(ConnectionError):
    """The other side ended the call."""


class Payload:
    """Tensors framed for sending, any number of times. It holds views of them, so they must not change."""

    def __init__(self, tensors: Tensors) -> None:
        self.specs = tuple(specs_of(tensors))
        self._chunks: list[list[bytes | memoryview]] = [
            [_data_field(sum(map(len, chunk))), *chunk] for chunk in pack(tensors, CHUNK_BYTES)
        ]
        self.size = sum(tensor.nbytes for tensor in tensors.values())

    def frames(self, message: pb.Up | pb.Down) -> Iterator[bytes]:
        """Serialized messages: `message` with the first chunk, then a chunk each."""
        # Serialized fields that follow one another read as one message.
        rest = message.SerializeToString() + _tensors_field(self.specs)
        for chunk in self._chunks or [[]]:
            yield b"".join([*chunk, rest])
            rest = b""


class Stream(Generic[Incoming]):
    """One task at a time may receive, and one may send."""

    def __init__(
        self,
        incoming: type[Incoming],
        read: Callable[[], Awaitable[Any]],
        write: Callable[[bytes], Awaitable[None]],
    ) -> None:
        """`read` gives bytes, or anything else at the end."""
        self._incoming: type[Incoming] = incoming
        self._read, self._write = read, write
        self._first_chunk = memoryview(b"")

    async def send(self, message: pb.Up | pb.Down, payload: Payload | None = None) -> None:
        for frame in payload.frames(message) if payload else [message.SerializeToString()]:
            await self._write(frame)

    async def receive(self, *kinds: str) -> Incoming:
        """The next message, which must be of one of these kinds."""
        message, self._first_chunk = await self._next()
        if (kind := message.WhichOneof("kind")) not in kinds:
            raise ProtocolError(f"expected {' or '.join(kinds)}, got {kind or 'an unknown message'}")
        return message

    async def chunks(self, size: int) -> AsyncIterator[memoryview]:
        """The `size` bytes that start in the last message. More or fewer raise ProtocolError."""
        chunk, self._first_chunk = self._first_chunk, memoryview(b"")
        while (size := size - len(chunk)) >= 0:
            yield chunk
            if not size:
                return
            message, chunk = await self._next()
            if not chunk or message.WhichOneof("kind"):
                raise ProtocolError(f"the tensors end {size:,} bytes early")
        raise ProtocolError("more bytes came than the tensors hold")

    async def tensors(self, message: Incoming, largest: int) -> Tensors:
        specs, size = declared_tensors(message, largest)
        return unpack(specs, await self.packed(size))

    async def packed(self, size: int) -> np.ndarray:
        packed, start = np.empty(size, np.uint8), 0
        async for chunk in self.chunks(size):
            packed.data[start : start + len(chunk)] = chunk
            start += len(chunk)
        return packed

    async def _next(self) -> tuple[Incoming, memoryview]:
        """A message, and its `data`."""
        if not isinstance(frame := await self._read(), bytes):
            raise StreamClosed
        length = sum(
            (byte & 0x7F) << shift for byte, shift in zip(frame[1:_DATA_START], _SHIFTS, strict=False)
        )
        in_our_form = frame.startswith(_data_field(length)) and _DATA_START + length <= len(frame)
        end = _DATA_START + length if in_our_form else 0
        try:
            message = self._incoming.FromString(frame[end:])
        except DecodeError:
            raise ProtocolError("a message is malformed") from None
        return message, memoryview(message.data) or memoryview(frame)[_DATA_START:end]


def new_event_loop() -> asyncio.AbstractEventLoop:
    """gRPC wakes all of a process's loops through one socket, and those that find it empty raise in vain."""

    def report(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        if not isinstance(context.get("exception"), BlockingIOError):
            loop.default_exception_handler(context)

    loop = asyncio.new_event_loop()
    loop.set_exception_handler(report)
    return loop


def declared_tensors(message: pb.Up | pb.Down, largest: int) -> tuple[list[TensorSpec], int]:
    """The specs and size of a message's tensors, checked before any memory is allocated."""
    if len(message.tensors) > MOST_TENSORS:
        raise ProtocolError(f"a message announces {len(message.tensors):,} tensors")
    specs = [TensorSpec(tensor.name, tensor.dtype, tuple(tensor.shape)) for tensor in message.tensors]
    if (size := packed_size(specs)) > largest:
        raise ProtocolError(f"a message announces {size:,} bytes, and the model allows {largest:,}")
    return specs, size


@lru_cache(8)  # each round repeats the last one's
def _tensors_field(specs: tuple[TensorSpec, ...]) -> bytes:
    described = (pb.Tensor(name=name, dtype=dtype, shape=shape) for name, dtype, shape in specs)
    return pb.Down(tensors=described).SerializeToString()  # Up has the same field


def _data_field(length: int) -> bytes:
    """The field's tag, then its length as a varint of four bytes."""
    groups = [length >> shift & 0x7F for shift in _SHIFTS]
    return bytes([_DATA_TAG, *(group | 0x80 for group in groups[:-1]), groups[-1]])
