"""What the ServerApp and the ClientApp put in Flower's records. Readers raise ValueError."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any, TypeVar

import safetensors
import safetensors.torch
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedopt.core.errors import SettingsError
from fedopt.core.messages import Tensors
from fedopt.core.text import printable
from fedopt.transport.contents import version_difference

FORMAT = 2
HEADER, TENSORS = "fedopt", "fedopt.tensors"

Value = TypeVar("Value")


def content(tensors: ArrayRecord | None = None, **header: Any) -> RecordDict:
    records = RecordDict({HEADER: ConfigRecord({"format": FORMAT, **header})})
    if tensors is not None:
        records[TENSORS] = tensors
    return records


def field(message: Message, key: str, kind: type[Value]) -> Value:
    if message.has_error():
        raise ValueError(reason_of(message))
    header = message.content.config_records.get(HEADER)
    if header is None or not isinstance(theirs := header.get("format"), int):
        raise ValueError("its message is not from fedopt")
    if theirs != FORMAT:
        from_node = bool(message.metadata.reply_to_message_id)
        raise SettingsError(
            version_difference(FORMAT, theirs) if from_node else version_difference(theirs, FORMAT)
        )
    if "failure" in header:
        raise ValueError(printable(str(header["failure"])))
    if not isinstance(value := header.get(key), kind):
        raise ValueError(f"its message has no '{key}'")
    return value


def to_record(tensors: Tensors) -> ArrayRecord:
    """As one safetensors file, because Flower's own arrays have no bfloat16."""
    data = safetensors.torch.save(
        {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}
    )
    return ArrayRecord({"all": Array("uint8", (len(data),), "safetensors", data)})


def from_record(records: RecordDict, key: str = TENSORS) -> Tensors:
    try:
        return safetensors.torch.load(records.array_records[key]["all"].data)
    except (KeyError, RuntimeError, safetensors.SafetensorError):
        raise ValueError("its tensors cannot be read") from None


def reason_of(message: Message) -> str:
    return printable(message.error.reason or f"Flower reports error {message.error.code}")


def words_in(config: Mapping[str, Any], key: str) -> list[str]:
    """The KEY=VALUE words in one string of a run config or node config."""
    try:
        words = shlex.split(str(config.get(key, "")))
    except ValueError as error:
        raise SettingsError(f"{key}: {error}") from None
    for word in words:
        if "=" not in word:
            raise SettingsError(f"{key}: expected KEY=VALUE, not '{word}'")
    return words
