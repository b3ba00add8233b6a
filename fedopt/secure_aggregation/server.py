"""The server's part in one attempt at a sum."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Protocol, TypeVar

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedopt.core.messages import Weighting
from fedopt.secure_aggregation import masks, shamir
from fedopt.secure_aggregation.client import mask_context
from fedopt.secure_aggregation.fixed_point import Scales
from fedopt.secure_aggregation.graph import Graph
from fedopt.secure_aggregation.messages import (
    Advert,
    Begin,
    Cohort,
    Confirmation,
    Keys,
    Message,
    Revealed,
    Senders,
    Shares,
    Survivors,
    Unmask,
)
from fedopt.secure_aggregation.words import Words

M = TypeVar("M", bound=Message)


class Ask(Protocol):
    def __call__(self, requests: Mapping[int, Message], reply: type[M]) -> dict[int, M]:
        """Send each client its request. Those that give no valid reply are left out of the result."""


class TooFewError(Exception):
    """The attempt cannot end in a sum."""


class UnmaskedAttempt:
    """A simulation's: the same rules on who is summed, without the keys."""

    def __init__(self, graph_of: Callable[[int], Graph]) -> None:
        self._graph_of = graph_of

    def begin(
        self, clients: Collection[int], scales: Scales, weighting: Weighting
    ) -> tuple[list[int], Senders]:
        """Those who are to train, and what they are told."""
        self._least = self._graph_of(len(clients)).least_survivors
        return sorted(clients), Senders(places=[], scales=scales, weighting=weighting)

    def confirm(self, survivors: Collection[int]) -> None:
        if len(survivors) < self._least:
            raise TooFewError(f"only {len(survivors)} clients are left, and a sum needs {self._least}")

    def unmask(self, words: Words, model_digest: Callable[[], bytes]) -> None:
        """Take the masks off the sum of the survivors' words, in place."""


class ServerAttempt(UnmaskedAttempt):
    def __init__(self, graph_of: Callable[[int], Graph], ask: Ask) -> None:
        super().__init__(graph_of)
        self._ask = ask

    def begin(
        self, clients: Collection[int], scales: Scales, weighting: Weighting
    ) -> tuple[list[int], Senders]:
        adverts = self._ask(dict.fromkeys(clients, Begin(attempt=secrets.token_bytes(16))), Advert)
        self._clients = sorted(adverts, key=lambda client: adverts[client].keys)  # by place
        self._graph = graph = self._graph_of(len(adverts))
        self._require(list(range(graph.size)))
        by_place = [adverts[client] for client in self._clients]
        self._keys = b"".join(advert.keys for advert in by_place)
        cohorts = {
            place: Cohort(keys=self._keys, adverts={peer: by_place[peer] for peer in graph.peers(place)})
            for place in range(graph.size)
        }
        self._shares = self._ask_places(cohorts, Shares)
        self._senders = Senders(
            places=self._require(sorted(self._shares)), scales=scales, weighting=weighting
        )
        return sorted(self._clients[place] for place in self._shares), self._senders

    def confirm(self, survivors: Collection[int]) -> None:
        present = set(survivors)
        self._survivors = self._require([p for p, client in enumerate(self._clients) if client in present])
        request = Survivors(places=self._survivors)
        self._confirmed = self._ask_places(dict.fromkeys(self._survivors, request), Confirmation)
        if len(self._confirmed.keys() & self._graph.committee) < self._graph.shares_needed:
            raise TooFewError("too few clients have confirmed who is in the sum")

    def unmask(self, words: Words, model_digest: Callable[[], bytes]) -> None:
        graph, confirmed = self._graph, self._confirmed
        signatures = {place: confirmed[place].signature for place in confirmed.keys() & graph.committee}
        addressed: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        for sender, shares in self._shares.items():
            for receiver, encrypted in shares.encrypted.items():
                addressed[receiver][sender] = encrypted
        requests = {place: Unmask(signatures=signatures, encrypted=addressed[place]) for place in confirmed}
        revealed: defaultdict[int, dict[int, bytes]] = defaultdict(dict)
        for holder, reply in self._ask_places(requests, Revealed).items():
            for owner, share in reply.shares.items():
                revealed[owner][holder] = share
        masks.apply(words, [(key, -sign) for key, sign in self._masks_left(revealed, model_digest)])

    def _masks_left(
        self, revealed: Mapping[int, dict[int, bytes]], model_digest: Callable[[], bytes]
    ) -> Iterator[masks.Mask]:
        """Each survivor's own, and those that it shares with a client that dropped out."""
        survivors = set(self._survivors)
        dropped = set(self._senders.places) - survivors
        context = mask_context(self._keys, self._senders, model_digest()) if dropped else b""
        for place in self._senders.places:
            keys, partners = Keys.at(self._keys, place), survivors.intersection(self._graph.holders(place))
            secret = shamir.join(dict(islice(revealed[place].items(), self._graph.shares_needed)))
            if place in survivors:
                _require_rebuilt(masks.digest(secret) == keys.seed_digest)
                yield masks.own_mask(secret)
            elif partners:
                key = X25519PrivateKey.from_private_bytes(secret)
                _require_rebuilt(key.public_key().public_bytes_raw() == keys.mask)
                for other in partners:
                    shared, sign = masks.pair_mask(
                        key, Keys.at(self._keys, other).mask, place, other, context
                    )
                    yield shared, -sign

    def _ask_places(self, requests: Mapping[int, Message], reply: type[M]) -> dict[int, M]:
        replies = self._ask({self._clients[place]: request for place, request in requests.items()}, reply)
        return {place: replies[self._clients[place]] for place in requests if self._clients[place] in replies}

    def _require(self, places: list[int]) -> list[int]:
        if objection := self._graph.objection(places):
            raise TooFewError(objection)
        return places


def _require_rebuilt(right: bool) -> None:
    if not right:
        raise TooFewError("too few clients have helped to take the masks off")
