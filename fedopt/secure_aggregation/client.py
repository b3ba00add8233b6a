"""One client's part in one attempt at a sum. It trusts nothing that the server says."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from fedopt.core.identity import Identity
from fedopt.secure_aggregation import masks, shamir
from fedopt.secure_aggregation.graph import Graph
from fedopt.secure_aggregation.messages import (
    KEYS_BYTES,
    Advert,
    Begin,
    Cohort,
    Confirmation,
    Keys,
    ProtocolViolation,
    Revealed,
    Senders,
    Shares,
    Survivors,
    Unmask,
)
from fedopt.secure_aggregation.words import Words

NONCE = bytes(12)  # each key encrypts one message


class ClientAttempt:
    """Its secrets are new, and never stored. Each stage runs once, in order, and a refusal ends it."""

    def __init__(
        self, identity: Identity, graph_of: Callable[[int], Graph], run: str, round: int, begin: Begin
    ) -> None:
        """`graph_of` gives the graph for a cohort's size."""
        self._identity, self._graph_of = identity, graph_of
        self._attempt = masks.digest(
            b"fedopt secure aggregation", run.encode(), round.to_bytes(8), begin.attempt
        )
        self._cipher_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._seed = secrets.token_bytes(shamir.SECRET_BYTES)
        public = (key.public_key().public_bytes_raw() for key in (self._cipher_key, self._mask_key))
        keys = b"".join([*public, masks.digest(self._seed)])
        signature = identity.sign(masks.digest(b"keys", self._attempt, keys))
        self.advert = Advert(keys=keys, certificate=identity.certificate, signature=signature)
        self._due: type | None = Cohort

    def share(self, cohort: Cohort) -> Shares:
        self._take(cohort)
        listed = [cohort.keys[at : at + KEYS_BYTES] for at in range(0, len(cohort.keys), KEYS_BYTES)]
        if self.advert.keys not in listed or len(cohort.keys) % KEYS_BYTES or not _rising(listed):
            raise ProtocolViolation("the cohort's keys are out of order, or lack this client's")
        self._graph = graph = self._graph_of(len(listed))
        self._place, self._keys = listed.index(self.advert.keys), cohort.keys
        self._check_enough(range(graph.size))
        self._adverts = {**cohort.adverts, self._place: self.advert}
        self._check_signers(listed)
        self._cohort = masks.digest(self._attempt, cohort.keys)
        holders = graph.holders(self._place)
        of_seed, of_key = (
            shamir.split(secret, holders, graph.shares_needed)
            for secret in (self._seed, self._mask_key.private_bytes_raw())
        )
        self._agreed = {
            each: masks.agree(self._cipher_key, Keys.at(self._keys, each).cipher) for each in holders
        }
        encrypted = {
            each: self._cipher(self._place, each).encrypt(NONCE, of_seed[each] + of_key[each], None)
            for each in holders
        }
        self._due = Senders
        return Shares(encrypted=encrypted)

    def mask(self, senders: Senders, model_digest: bytes, words: Words, least: float = 0) -> None:
        """Mask `words` in place. Clients that saw another model or cohort get masks that never cancel.

        `least` is how many the sum must have for this upload's sake, beyond what the graph demands.
        """
        self._take(senders)
        self._graph = replace(self._graph, min_clients=max(self._graph.min_clients, math.ceil(least)))
        self._check_members(senders.places, range(self._graph.size))
        self._senders, self._context = senders.places, mask_context(self._keys, senders, model_digest)
        others = set(self._graph.holders(self._place)).intersection(senders.places) - {self._place}
        pairs = (
            masks.pair_mask(
                self._mask_key, Keys.at(self._keys, other).mask, self._place, other, self._context
            )
            for other in others
        )
        masks.apply(words, [masks.own_mask(self._seed), *pairs])
        self._due = Survivors

    def confirm(self, survivors: Survivors) -> Confirmation:
        self._take(survivors)
        self._check_members(survivors.places, self._senders)
        self._survivors = set(survivors.places)
        listed = survivors.model_dump_json().encode()
        self._statement = masks.digest(b"survivors", self._cohort, self._context, listed)
        self._due = Unmask
        return Confirmation(signature=self._identity.sign(self._statement))

    def reveal(self, unmask: Unmask) -> Revealed:
        """A share of a survivor's seed or of a drop-out's key. Both together would show its update."""
        self._take(unmask)
        signers = self._survivors.intersection(self._graph.committee, unmask.signatures)
        if (
            sum(self._has_signed(each, unmask.signatures[each]) for each in signers)
            < self._graph.shares_needed
        ):
            raise ProtocolViolation("too few clients have confirmed the same model, cohort and survivors")
        shares = {}
        for owner in set(self._senders).intersection(self._agreed, unmask.encrypted):
            with suppress(InvalidTag):  # other holders may still have theirs
                both = self._cipher(owner, self._place).decrypt(NONCE, unmask.encrypted[owner], None)
                of_seed, of_key = both[: shamir.SHARE_BYTES], both[shamir.SHARE_BYTES :]
                shares[owner] = of_seed if owner in self._survivors else of_key
        return Revealed(shares=shares)

    def _take(self, request: object) -> None:
        due, self._due = self._due, None
        if type(request) is not due:
            raise ProtocolViolation("a stage is repeated or out of turn")

    def _check_signers(self, listed: list[bytes]) -> None:
        names = []
        for place in [self._place, *self._graph.peers(self._place)]:
            if (advert := self._adverts.get(place)) is None:
                raise ProtocolViolation("a client's keys come without its signature")
            content = masks.digest(b"keys", self._attempt, listed[place])
            names.append(self._identity.signer(advert.certificate, content, advert.signature))
        if any(names) and len(set(names)) < len(names):
            raise ProtocolViolation("one client stands in the cohort twice")

    def _check_members(self, places: list[int], among: Sequence[int]) -> None:
        if self._place not in places or not _rising(places) or not set(places) <= set(among):
            raise ProtocolViolation("a list of clients lacks this one, or has some that it cannot have")
        self._check_enough(places)

    def _check_enough(self, places: Sequence[int]) -> None:
        if objection := self._graph.objection(places):
            raise ProtocolViolation(objection)

    def _has_signed(self, place: int, signature: bytes) -> bool:
        try:
            self._identity.signer(self._adverts[place].certificate, self._statement, signature)
        except ValueError:
            return False
        return True

    def _cipher(self, sender: int, receiver: int) -> AESGCM:
        agreed = self._agreed[receiver if sender == self._place else sender]
        return AESGCM(masks.derive(agreed, b"shares", self._cohort, sender.to_bytes(8), receiver.to_bytes(8)))


def mask_context(keys: bytes, senders: Senders, model_digest: bytes) -> bytes:
    return masks.digest(keys, senders.model_dump_json().encode(), model_digest)


def _rising(items: Sequence[bytes] | Sequence[int]) -> bool:
    return all(earlier < later for earlier, later in pairwise(items))  # type: ignore[operator]
