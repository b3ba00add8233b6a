"""The protocol among clients with real certificates, against a server that keeps to it and one that lies."""

from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from fedopt.core.identity import Identity
from fedopt.secure_aggregation.client import ClientAttempt
from fedopt.secure_aggregation.graph import Graph
from fedopt.secure_aggregation.messages import Begin, Cohort, Senders, Survivors, Unmask, read_request
from fedopt.secure_aggregation.server import ServerAttempt, TooFewError
from fedopt.secure_aggregation.words import EXACT_RING, Words
from fedopt.transport.credentials import Credentials
from fedopt.transport.identity import CertificateIdentity
from fedopt_server.certificates import issue

STAGES = ["begin", "cohort", "upload", "survivors", "unmask"]
GRAPH = partial(Graph, threshold=0.5, min_clients=2)
BEGIN = Begin(attempt=bytes(16))


@pytest.fixture(scope="module")
def parties(tmp_path_factory):
    ours, theirs = tmp_path_factory.mktemp("ours"), tmp_path_factory.mktemp("theirs")
    issue(ours, ["127.0.0.1"], list("abcde"))
    issue(theirs, ["127.0.0.1"], ["stranger"])
    folders = [*(ours / name for name in [*"abcde", "server"]), theirs / "stranger"]
    return {folder.name: CertificateIdentity(Credentials.read(folder)) for folder in folders}


def words_of(client, size=50):
    rng = np.random.default_rng(client)
    return Words([client - 3], {"a": rng.integers(-99, 99, size, np.int32), "b": rng.integers(-99, 99, 7)})


def run(identities, leaves_at, graph_of=GRAPH):
    """The survivors, and their sum. `leaves_at` has the first stage that a client misses."""
    clients = {}

    def stays(client, stage):
        return client not in leaves_at or STAGES.index(stage) < STAGES.index(leaves_at[client])

    def answer(client, request):
        if request.stage == "begin":
            clients[client] = ClientAttempt(identities[client], graph_of, "run", 1, request)
            return clients[client].advert
        method = {"cohort": "share", "survivors": "confirm", "unmask": "reveal"}[request.stage]
        return getattr(clients[client], method)(request)

    def ask(requests, reply):
        sent = {
            c: read_request(request.tensor()) for c, request in requests.items() if stays(c, request.stage)
        }
        return {client: reply.of(answer(client, request).tensor()) for client, request in sent.items()}

    server = ServerAttempt(graph_of, ask)
    trainers, senders = server.begin(range(len(identities)), {}, "equal")
    survivors, total = [client for client in trainers if stays(client, "upload")], None
    for client in survivors:
        clients[client].mask(senders, b"model", words := words_of(client))
        total = words if total is None else total.add(words)
    server.confirm(survivors)
    server.unmask(total, lambda: b"model")
    return survivors, total


def assert_is_sum(survivors, total):
    assert total.signed() == [sum(client - 3 for client in survivors)]
    for name, array in total.arrays.items():
        np.testing.assert_array_equal(array, sum(words_of(client).arrays[name] for client in survivors))


@settings(max_examples=60)
@given(leaves_at=st.dictionaries(st.integers(0, 4), st.sampled_from(STAGES), max_size=4))
def test_whoever_leaves_at_whatever_stage_the_sum_is_right_or_there_is_none(parties, leaves_at):
    joined = 5 - list(leaves_at.values()).count("begin")
    identities = [parties[name] for name in "abcde"]
    if 5 - len(leaves_at) >= max(2, joined // 2 + 1):
        survivors, total = run(identities, leaves_at)
        assert survivors == [c for c in range(5) if leaves_at.get(c) not in STAGES[:3]]
        assert_is_sum(survivors, total)
    else:
        with pytest.raises(TooFewError):
            run(identities, leaves_at)


def test_a_large_cohort_masks_with_its_neighbours_only():
    leaves_at = dict(zip(range(5), STAGES, strict=True))
    survivors, total = run([Identity()] * 40, leaves_at, partial(GRAPH, neighbours=12))
    assert survivors == list(range(3, 40))
    assert_is_sum(survivors, total)


class Liar:
    """Plays the server's stages by hand. Clients are in the order of their places."""

    def __init__(self, parties, names="abcde"):
        attempts = (ClientAttempt(parties[name], GRAPH, "run", 1, BEGIN) for name in names)
        self.clients = sorted(attempts, key=lambda client: client.advert.keys)
        self.everyone = list(range(len(names)))

    def cohort(self, clients=None):
        adverts = [client.advert for client in clients or self.clients]
        return Cohort(keys=b"".join(advert.keys for advert in adverts), adverts=dict(enumerate(adverts)))

    def up_to_uploads(self, models=None, size=50):
        self.shares = [client.share(self.cohort()) for client in self.clients]
        self.uploads = [words_of(place, size) for place in self.everyone]
        for place, client in enumerate(self.clients):
            client.mask(
                Senders(places=self.everyone, scales={}), (models or {}).get(place, b""), self.uploads[place]
            )
        return self

    def confirm(self, survivors, by=None):
        return {p: self.clients[p].confirm(Survivors(places=survivors)).signature for p in by or survivors}

    def reveal(self, place, signatures):
        encrypted = {sender: shares.encrypted[place] for sender, shares in enumerate(self.shares)}
        return self.clients[place].reveal(Unmask(signatures=signatures, encrypted=encrypted)).shares


def test_an_upload_looks_uniform_and_shares_no_mask_with_a_repeat_of_its_round(parties):
    first, again = (Liar(parties).up_to_uploads(size=200_000).uploads for _ in range(2))
    difference = first[0].arrays["a"] - again[0].arrays["a"]
    for array in (first[0].arrays["a"], difference, sum(each.arrays["a"] for each in first)):
        for column in array.view(np.uint8).reshape(-1, 4).T:
            assert stats.chisquare(np.bincount(column, minlength=256)).pvalue > 1e-9
    assert 2**2000 < first[0].exact[0] % EXACT_RING < EXACT_RING - 2**2000


def test_a_client_gives_one_of_a_peers_two_shares_and_only_once(parties):
    liar = Liar(parties).up_to_uploads()
    signatures = liar.confirm(liar.everyone)
    assert liar.reveal(0, signatures).keys() == set(liar.everyone)
    with pytest.raises(ValueError, match="repeated"):
        liar.confirm([0, 1, 2, 3], by=[0])
    with pytest.raises(ValueError, match="repeated"):
        liar.reveal(0, signatures)


def test_telling_some_clients_that_one_has_dropped_out_gets_nothing_from_them(parties):
    liar = Liar(parties).up_to_uploads()
    signatures = liar.confirm(liar.everyone, by=[2, 3, 4]) | liar.confirm([0, 1, 2, 3], by=[0, 1])
    for place in (0, 1):
        with pytest.raises(ValueError, match="too few clients have confirmed"):
            liar.reveal(place, signatures)


def test_claiming_that_most_have_dropped_out_is_refused(parties):
    with pytest.raises(ValueError, match="a sum needs 3"):
        Liar(parties).up_to_uploads().confirm([0, 1])


def test_a_client_that_is_shown_another_model_stays_masked(parties):
    liar = Liar(parties).up_to_uploads(models={0: b"crafted"})
    signatures = liar.confirm(liar.everyone)
    with pytest.raises(ValueError, match="too few clients have confirmed"):
        liar.reveal(0, signatures)
    # The others give up its seed, but its pairs' masks do not cancel against theirs.
    server = ServerAttempt(
        GRAPH, lambda requests, reply: {p: reply(shares=liar.reveal(p, signatures)) for p in (1, 2, 3)}
    )
    vars(server).update(
        _graph=GRAPH(5),
        _clients=liar.everyone,
        _keys=liar.cohort().keys,
        _shares=dict(enumerate(liar.shares)),
        _senders=Senders(places=liar.everyone, scales={}),
        _survivors=liar.everyone,
        _confirmed={p: type("Signed", (), {"signature": s}) for p, s in signatures.items()},
    )
    total, *others = liar.uploads
    for words in others:
        total.add(words)
    server.unmask(total, lambda: b"")
    assert np.abs(total.arrays["a"].astype(float)).mean() > 2**28


def test_clients_that_are_shown_different_cohorts_cannot_read_each_others_shares(parties):
    liar = Liar(parties)
    victim, *others = liar.clients
    shares = victim.share(liar.cohort(liar.clients[:4]))
    liar.shares = [shares, *(client.share(liar.cohort()) for client in others)]
    for client in others:
        client.mask(Senders(places=liar.everyone, scales={}), b"", words_of(0))
    signatures = liar.confirm(liar.everyone, by=[1, 2, 3, 4])
    assert all(0 not in liar.reveal(place, signatures) for place in (1, 2, 3))


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["a", "b", "server"], "not from an authority"),
        (["a", "b", "stranger"], "not from an authority"),
        ("abb", "twice"),
    ],
)
def test_the_server_cannot_fill_the_cohort_with_keys_of_its_own(parties, names, reason):
    liar = Liar(parties, names)
    (honest,) = (client for client in liar.clients if client.advert.certificate == parties["a"].certificate)
    with pytest.raises(ValueError, match=reason):
        honest.share(liar.cohort())


def test_keys_from_another_attempt_are_refused(parties):
    liar = Liar(parties, "ab")
    honest, stale = liar.clients[0], ClientAttempt(parties["c"], GRAPH, "run", 1, Begin(attempt=b"1" * 16))
    with pytest.raises(ValueError, match="signature is not that of 'c'"):
        honest.share(liar.cohort(sorted([*liar.clients, stale], key=lambda client: client.advert.keys)))
