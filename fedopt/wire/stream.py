"""Messages and the tensors that follow them, over any pair of functions that carry frames of bytes."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from fedopt.messages import Tensors
from fedopt.wire import federation_pb2 as pb
from fedopt.wire.codec import Spec, pack, packed_size, specs_of, unpack

PROTOCOL = 1
SERVICE = "fedopt.v1.Federation"
CHUNK_BYTES = 1 << 20
LARGEST_UP, LARGEST_DOWN = 1 << 24, 1 << 26  # bytes of one message; a description may hold a tokenizer
MOST_TENSORS = 100_000
# For both ends. Pings keep a connection open through NAT, and find a peer that has vanished.
GRPC_OPTIONS = (
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 60_000),
    ("grpc.http2.max_pings_without_data", 0),
)

# Protobuf would copy each chunk twice more in each direction, so the `data` field is written and found here.
_DATA_TAG = pb.Up.DATA_FIELD_NUMBER << 3 | 2
_DATA_START = 5

Incoming = TypeVar("Incoming", pb.Up, pb.Down)


class ProtocolError(ValueError):
    """The other side sent what it should not have."""


class Closed(ConnectionError):
    """The other side ended the call."""


class Parcel:
    """Tensors made ready to send, any number of times. It holds views of them, so they must not change."""

    def __init__(self, tensors: Tensors) -> None:
        described = (
            pb.Tensor(name=name, dtype=dtype, shape=shape) for name, dtype, shape in specs_of(tensors)
        )
        self._specs = pb.Down(tensors=described).SerializeToString()  # Up has the same field
        self._chunks: list[list[bytes | memoryview]] = [
            [_data_field(sum(map(len, chunk))), *chunk] for chunk in pack(tensors, CHUNK_BYTES)
        ]
        self.size = sum(tensor.nbytes for tensor in tensors.values())

    def frames(self, message: pb.Up | pb.Down) -> Iterator[bytes]:
        """Serialized messages: `message` with the first chunk, then a chunk each."""
        # Serialized fields that follow one another read as one message.
        head = message.SerializeToString() + self._specs
        for chunk in self._chunks or [[]]:
            yield b"".join([head, *chunk])
            head = b""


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

    async def send(self, message: pb.Up | pb.Down, parcel: Parcel | None = None) -> None:
        for frame in parcel.frames(message) if parcel else [message.SerializeToString()]:
            await self._write(frame)

    async def receive(self, *kinds: str) -> Incoming:
        """The next message, which must be of one of these kinds."""
        message = self._parse(await self._frame())
        if (kind := message.WhichOneof("kind")) not in kinds:
            raise ProtocolError(f"expected {' or '.join(kinds)}, got {kind or 'an unknown message'}")
        return message

    async def chunks(self, message: Incoming, size: int) -> AsyncIterator[bytes | memoryview]:
        """The `size` bytes that start in `message`. Reading stops at the first frame too many."""
        chunk: bytes | memoryview = message.data
        while (size := size - len(chunk)) >= 0:
            yield chunk
            if not size:
                return
            if not (chunk := self._data(await self._frame())):
                raise ProtocolError(f"the tensors end {size:,} bytes early")
        raise ProtocolError("more bytes came than the tensors hold")

    async def tensors(self, message: Incoming, largest: int) -> Tensors:
        specs, size = announced(message, largest)
        return unpack(specs, await self.packed(message, size))

    async def packed(self, message: Incoming, size: int) -> np.ndarray:
        packed, start = np.empty(size, np.uint8), 0
        async for chunk in self.chunks(message, size):
            packed.data[start : start + len(chunk)] = chunk
            start += len(chunk)
        return packed

    async def _frame(self) -> bytes:
        if not isinstance(frame := await self._read(), bytes):
            raise Closed
        return frame

    def _parse(self, frame: bytes) -> Incoming:
        try:
            return self._incoming.FromString(frame)
        except DecodeError:
            raise ProtocolError("a message is malformed") from None

    def _data(self, frame: bytes) -> bytes | memoryview:
        if len(frame) > _DATA_START and frame.startswith(_data_field(len(frame) - _DATA_START)):
            return memoryview(frame)[_DATA_START:]
        message = self._parse(frame)
        return b"" if message.WhichOneof("kind") else message.data


def announced(message: pb.Up | pb.Down, largest: int) -> tuple[list[Spec], int]:
    """The specs and size of a message's tensors, checked before any room is made for them."""
    if len(message.tensors) > MOST_TENSORS:
        raise ProtocolError(f"a message announces {len(message.tensors):,} tensors")
    specs = [Spec(tensor.name, tensor.dtype, tuple(tensor.shape)) for tensor in message.tensors]
    try:
        size = packed_size(specs)
    except ValueError as error:
        raise ProtocolError(str(error)) from None
    if size > largest:
        raise ProtocolError(f"a message announces {size:,} bytes, and the model allows {largest:,}")
    return specs, size


def printable(text: Iterable[str], longest: int = 500) -> str:
    """Another party's text, safe for one line of a log."""
    return "".join(c if c.isprintable() else " " for c, _ in zip(text, range(longest), strict=False))


def _data_field(length: int) -> bytes:
    """The field's tag, then its length as a varint of four bytes."""
    groups = [length >> shift & 0x7F for shift in (0, 7, 14, 21)]
    return bytes([_DATA_TAG, *(group | 0x80 for group in groups[:-1]), groups[-1]])
