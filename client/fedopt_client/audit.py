"""What each message to the server holds, in the words of the audit log and of a dry run."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import TensorSpec
from fedopt.transport.contents import read_object
from fedopt.transport.stream import Payload

LONGEST_QUOTE = 1 << 18


def disclosure(message: pb.Up, payload: Payload | None, reply: str = "") -> dict[str, Any] | None:
    """None for a message that only paces the exchange. `reply` is what a result or an answer is called."""
    content: Any
    match message.WhichOneof("kind"):
        case "hello":
            what, content = "greeting", {field.name: value for field, value in message.hello.ListFields()}
        case "summary":
            count = {"examples": message.summary.examples} if message.summary.examples else {}
            content = json.loads(message.summary.json) | count
            what = "summary" if content else "acceptance"
        case "ready":
            ready = message.ready
            content = {"frozen_digest": ready.frozen_digest.hex(), "has_test": ready.has_test}
            what, content = "model signature", {"tensors": json.loads(ready.signature), **content}
        case "answer":
            what, content = reply, json.loads(message.answer.json)
        case "result":
            what, content = ("failure", message.result.failure) if message.result.failure else (reply, None)
        case "refusal":
            what, content = "refusal", message.refusal.reason
        case "offer" | "idle":
            return None
        case kind:
            raise AssertionError(f"the audit log does not know the message {kind}")
    details = {"content": content, "tensors": payload and shapes(payload.specs)}
    size = message.ByteSize() + (payload.size if payload else 0)
    return {"what": what, "bytes": size, **{key: value for key, value in details.items() if value}}


def shapes(specs: Iterable[TensorSpec]) -> dict[str, list[int]]:
    return {spec.name: list(spec.shape) for spec in specs if all(spec.shape)}


def readable(text: str) -> Any:
    """The server's JSON, for the log. Only its start if it is long, as with a tokenizer's vocabulary."""
    with suppress(ValueError):
        if len(text) <= LONGEST_QUOTE:
            return read_object(text)
    return text[:LONGEST_QUOTE]
