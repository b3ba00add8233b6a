"""What the server and a client say in one attempt at a sum, in order.

    server                         client
    Begin                  ->
                           <-      Advert       fresh keys, signed
    Cohort                 ->
                           <-      Shares       of its two secrets, encrypted for its neighbours
    Senders, and the model ->
                           <-      its masked update
    Survivors              ->
                           <-      Confirmation its signature of them
    Unmask                 ->
                           <-      Revealed     for each neighbour, a share of one of the two secrets

Clients are referred to by their place in `Cohort.keys`.
"""

from __future__ import annotations

from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, TypeAdapter
from torch import Tensor

from fedopt.core.messages import Weighting
from fedopt.secure_aggregation.fixed_point import Scales
from fedopt.secure_aggregation.shamir import SHARE_BYTES

KEYS_BYTES = 96
Share = Annotated[bytes, Field(min_length=SHARE_BYTES, max_length=SHARE_BYTES)]


class ProtocolViolation(ValueError):
    """The other party has not kept to the protocol."""


class Keys(NamedTuple):
    """One client's, all public."""

    cipher: bytes  # X25519, for the shares that neighbours send it
    mask: bytes  # X25519, for the masks of its pairs
    seed_digest: bytes  # by which the server checks the seed of its own mask, once that is rebuilt

    @classmethod
    def at(cls, keys: bytes, place: int) -> Keys:
        return cls(*(keys[at : at + 32] for at in range(place * KEYS_BYTES, (place + 1) * KEYS_BYTES, 32)))


class Message(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64")

    def tensor(self) -> Tensor:
        return torch.frombuffer(bytearray(self.model_dump_json(), "ascii"), dtype=torch.uint8)

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls.model_validate_json(_content(tensor))


class Begin(Message):
    stage: Literal["begin"] = "begin"
    attempt: Annotated[bytes, Field(min_length=16, max_length=16)]  # random: a resume repeats round numbers


class Advert(Message):
    keys: Annotated[bytes, Field(min_length=KEYS_BYTES, max_length=KEYS_BYTES)]
    certificate: Annotated[bytes, Field(max_length=1 << 15)]
    signature: Annotated[bytes, Field(max_length=1 << 11)]


class Cohort(Message):
    stage: Literal["cohort"] = "cohort"
    keys: bytes  # of every client, in rising order: an order that the server cannot choose
    adverts: dict[NonNegativeInt, Advert]  # of this client's peers


class Shares(Message):
    encrypted: dict[NonNegativeInt, Annotated[bytes, Field(max_length=128)]]  # by receiver


class Senders(Message):
    stage: Literal["senders"] = "senders"
    places: list[NonNegativeInt]  # of those who have sent their shares
    scales: Scales
    weighting: Weighting = "examples"  # a client is not told the server's aggregator


class Survivors(Message):
    stage: Literal["survivors"] = "survivors"
    places: list[NonNegativeInt]  # of those whose updates are in the sum


class Confirmation(Message):
    signature: Annotated[bytes, Field(max_length=1 << 11)]


class Unmask(Message):
    stage: Literal["unmask"] = "unmask"
    signatures: dict[NonNegativeInt, bytes]  # of the committee
    encrypted: dict[NonNegativeInt, bytes]  # by sender


class Revealed(Message):
    shares: dict[NonNegativeInt, Share]  # by owner: of a survivor's seed, or else of the mask key


Request = Begin | Cohort | Senders | Survivors | Unmask
_REQUEST: TypeAdapter[Request] = TypeAdapter(Annotated[Request, Field(discriminator="stage")])


def read_request(tensor: Tensor) -> Request:
    return _REQUEST.validate_json(_content(tensor))


def _content(tensor: Tensor) -> bytes:
    if tensor.dtype != torch.uint8:
        raise ProtocolViolation("a message is not made of bytes")
    return tensor.cpu().numpy().tobytes()
