"""Truncated, repeated, stale and malformed messages end at most their own call."""

import random

import grpc
import torch

from fedopt.transport import federation_pb2 as pb
from fedopt.transport.stream import PROTOCOL
from tests.deployment.lab import PLUGIN, all_exit, steered
from tests.deployment.puppet import SIZE, Puppet, update

HELLO = pb.Up(hello=pb.Hello(protocol=PROTOCOL, name="c1", partition=1))
SUMMARY = pb.Up(summary=pb.Summary())


def changed(message, **fields):
    return pb.Up(**{"result": message.result, "tensors": message.tensors, "data": message.data, **fields})


def one_tensor(ticket, dtype, *shape):
    return pb.Up(result=pb.Result(ticket=ticket), tensors=[pb.Tensor(name="x", dtype=dtype, shape=shape)])


def test_bad_greetings_are_refused(lab):
    server = lab.server(*steered(2, "rounds=1"))
    server.says("waiting for 2")
    rng = random.Random(0)
    cases = [
        ([b"\xff\xff\xff"], "malformed"),
        ([b""], "expected hello"),
        ([update(1)], "expected hello"),
        ([pb.Up(hello=pb.Hello(protocol=99, name="c1"))], "upgrade fedopt on the server"),
        ([pb.Up(hello=pb.Hello(protocol=1, name="c1"))], "upgrade fedopt on the client"),
        ([pb.Up(hello=pb.Hello(protocol=PROTOCOL, name="a\nb"))], "--name"),
        (
            [pb.Up(hello=pb.Hello(protocol=PROTOCOL, name="c1", partition=2**64 - 1)), SUMMARY],
            "partitions 0 to 1",
        ),
        ([HELLO, HELLO], "expected summary"),
        ([HELLO, SUMMARY, HELLO], "expected ready"),
        ([HELLO, SUMMARY, pb.Up(ready=pb.Ready(signature="[" * 100_000))], "nested too deeply"),
        ([HELLO, SUMMARY, pb.Up(ready=pb.Ready(signature='{"1.weight": 3}'))], "'1.weight'"),
        ([HELLO, bytes(17 << 20)], ""),
        *(([HELLO, rng.randbytes(rng.randrange(1, 60))], "") for _ in range(20)),
    ]
    for messages, reason in cases:
        with Puppet(lab.address) as puppet:
            puppet.send(*messages)
            code, details = puppet.ending()
        assert code not in (grpc.StatusCode.OK, grpc.StatusCode.UNKNOWN) and reason in details
    all_exit(server, lab.client(0), lab.client(1))


def test_bad_uploads_cost_their_sender_the_round(lab):
    cases = [
        (lambda t: [update(t, size=100 * SIZE)], "and the model allows"),
        (lambda t: [one_tensor(t, "float32", 2**39)], "and the model allows"),
        (lambda t: [one_tensor(t, "float32", 0, 2**63)], "impossible"),
        (lambda t: [one_tensor(t, "object", 1)], "impossible"),
        (lambda t: [changed(update(t), data=update(t).data + b"x")], "more bytes came"),
        (lambda t: [changed(update(t), data=bytes(10)), update(t)], "bytes early"),
        (lambda t: [changed(update(t), data=bytes(10)), None], "connection was lost"),
        (lambda t: [changed(update(t), tensors=[*update(t).tensors] * 2)], "one name"),
        (lambda t: [changed(update(t), tensors=[], data=b"")], "no example count"),
        (lambda t: [update(t, size=SIZE - 1)], "its 'delta' is"),
        (lambda t: [update(t, float("inf"))], "not finite"),
        (lambda t: [pb.Up(result=pb.Result(ticket=t, failure="\x1b[2Jforged\nline"))], " [2Jforged line"),
        (lambda t: [pb.Up(offer=pb.Offer())] * 2, "expected result or idle"),
        (lambda t: [HELLO], "expected offer"),
        (lambda t: [b"\x7a\xff"], "malformed"),
    ]
    holds = [lab.hold(0, 2 * place + 1) for place in range(len(cases) + 1)]
    settings = [f"rounds={len(holds) * 2 - 1}", "deployment={grace: 0, clients: 1, buffer_mib: 0}"]
    server, honest = lab.server(*steered(len(holds), *settings)), lab.client(0)
    # Each puppet joins while the honest client is held in an odd round, and misbehaves in the next.
    for number, (messages, reason) in enumerate(cases, 1):
        lab.holds(0, 2 * number - 1)
        with Puppet(lab.address) as puppet:
            puppet.join(number)
            server.says(f"client c{number} has joined")
            holds[number - 1].unlink()
            puppet.send(*messages(puppet.receive("task").ticket))
            lab.holds(0, 2 * number + 1)
        assert reason in lab.rows(name="clients")[2 * number - 1]["refused"][f"c{number}"]
    holds[-1].unlink()
    all_exit(server, honest)
    assert [line["clients"] for line in lab.rows(name="clients")] == [["c0"]] * (2 * len(cases) + 1)


def test_stale_and_repeated_updates_are_ignored_and_any_chunking_is_taken(lab):
    server = lab.server("algorithm=fedavg", f"model={PLUGIN}:zeros", "rounds=2", "partition.clients=1")
    server.says("waiting for 1")
    with Puppet(lab.address) as puppet:
        puppet.join(0)
        puppet.receive("task")
        puppet.send(b"\xff")  # from the only client, so the round starts again
        puppet.ending()
    with Puppet(lab.address) as puppet:
        puppet.join(0)
        first = puppet.receive("task").ticket
        puppet.send(update(first + 1, 100), update(first, 1), update(first, 100))
        whole = update(puppet.receive("task").ticket, 2)
        pieces = [pb.Up(data=whole.data[at : at + 100]) for at in range(0, len(whole.data), 100)]
        puppet.send(update(first, 100), pb.Up(idle=pb.Idle()), changed(whole, data=b""), *pieces)
        puppet.receive("finish")
    server.exits()
    assert all(torch.equal(tensor, torch.full_like(tensor, -3)) for tensor in lab.model().values())
    assert [row["clients"] for row in lab.rows()] == [1, 1]


def test_a_client_cannot_pass_its_failure_off_as_a_simulated_drop_out(lab):
    server = lab.server(*steered(1, "rounds=1"))
    server.says("waiting for 1")
    with Puppet(lab.address) as puppet:
        puppet.join(0)
        puppet.send(pb.Up(result=pb.Result(ticket=puppet.receive("task").ticket, failure="it dropped out")))
        puppet.receive("finish")
    server.exits(1, r"no usable update \(client c0: it dropped out\)")
