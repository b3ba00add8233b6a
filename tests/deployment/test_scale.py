"""Many clients, and large models."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import grpc
import pytest
import torch
from safetensors import safe_open

from fedopt.transport import federation_pb2 as pb
from fedopt.transport.codec import unpack
from fedopt.transport.stream import Payload, Stream, declared_tensors
from fedopt_client import client
from fedopt_server import network
from fedopt_server.assignments import Assignment
from tests.deployment.lab import PLUGIN, all_exit, until

ROOT = Path(__file__).parents[2]


def peak_mib(party):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{party.process.pid}/status").read_text())[1]) / 1024


def large_run(lab, clients, processes, cohort, rounds, out):
    """The server's peak memory in MiB, with a model of 0.8 MB."""
    settings = [f"partition.clients={clients}", f"server.clients_per_round={cohort}", f"rounds={rounds}"]
    settings += ["algorithm=fedavg", "model.hidden=[2650]", "evaluate_every=0", "deployment.gather=600"]
    server, peak = lab.server(*settings, "deployment.buffer_mib=16", out=out), 0
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}
    with ExitStack() as stack:
        crowds = []
        for first, stop in pairwise(range(0, clients + 1, clients // processes)):
            words = [sys.executable, "-m", "tests.deployment.crowd", lab.address, str(first), str(stop)]
            crowds.append(stack.enter_context(subprocess.Popen(words, cwd=lab.folder, env=environment)))
            stack.callback(crowds[-1].kill)
        for round in range(1, rounds):
            until(
                lambda round=round: len(lab.rows(out)) >= round or not server.process.is_alive(),
                "a round",
                900,
            )
            peak = max(peak, peak_mib(server))
        server.exits(seconds=300)
        assert [crowd.wait(120) for crowd in crowds] == [0] * processes
    assert [row["clients"] for row in lab.rows(out)] == [cohort] * rounds
    assert server.log.count("has joined") == clients
    return peak


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_cohort_that_takes_turns_equals_the_simulation(lab):
    lab.certify(*(f"c{index}" for index in range(40)))
    large_run(lab, 40, 1, 40, 2, "run")
    lab.start("simulate", "run/config.yaml", "--out", "simulated").exits()
    torch.testing.assert_close(lab.model(), lab.model("simulated"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_thousand_clients_need_no_memory_for_each_model(lab):
    lab.certify(*(f"c{index}" for index in range(1000)))
    few, many = large_run(lab, 20, 1, 20, 20, "few"), large_run(lab, 1000, 2, 1000, 20, "many")
    seconds = sorted(row["seconds"] for row in lab.rows("many"))[10]
    print(f"server peak: {few:.0f} MiB with 20 clients, {many:.0f} MiB with 1,000; {seconds:.1f} s a round")
    assert many - few < 250  # a model for each would be 760 MiB


@pytest.mark.parametrize("size", [3_000_000, pytest.param(150_000_000, marks=pytest.mark.slow)])
def test_a_large_model_arrives_intact(lab, size):
    model = f"{PLUGIN}:ballast"
    settings = [f"plugins={PLUGIN}", "algorithm=ramp", f"model={model}", f"model.size={size}", "stack=false"]
    settings += ["rounds=1", "partition.clients=1", "server.aggregator=plain-mean", "data.test_examples=1"]
    all_exit(lab.server(*settings), lab.client(0, "--model", model), seconds=600)
    with safe_open(lab.folder / "run/model.safetensors", "pt") as file:
        final = file.get_slice("ballast")
        assert final.get_shape() == [size]
        for start in range(0, size, 1 << 24):
            stop = min(size, start + (1 << 24))
            assert torch.equal(final[start:stop], torch.arange(start, stop).remainder_(1_000_003).float() * 2)


@pytest.mark.slow
def test_a_tensor_over_2_gib_crosses_grpc_in_both_directions(tmp_path):
    """The transport alone: a whole run would hold ten copies of it."""
    size = 2**29 + 1000
    tensors = {"large": torch.arange(size, dtype=torch.int32), "after": torch.tensor(7)}

    async def echo(_, context):
        stream = Stream(pb.Up, context.read, context.write)
        assignment = Assignment(0, pb.Task(), None, 5 * size, tmp_path, 0, None)
        specs, length = declared_tensors(await stream.receive("result"), 5 * size)
        upload = unpack(specs, await assignment.receive(stream, length))
        await stream.send(pb.Down(task=pb.Task()), Payload(upload))

    async def there_and_back():
        server, method = grpc.aio.server(options=network.OPTIONS), grpc.stream_stream_rpc_method_handler(echo)
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("test", {"Echo": method})])
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}", client.OPTIONS) as channel:
            call = channel.stream_stream("/test/Echo")()
            stream = Stream(pb.Down, call.read, call.write)
            await stream.send(pb.Up(result=pb.Result()), Payload(tensors))
            arrived = await stream.tensors(await stream.receive("task"), 5 * size)
        await server.stop(None)
        assert all(torch.equal(arrived[name], tensor) for name, tensor in tensors.items())

    asyncio.run(there_and_back())
