"""A server that sends whatever a test likes to one real client, and keeps every byte that comes back."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
import torch

from fedopt.core.errors import FedoptError
from fedopt.core.layout import Weights
from fedopt.core.messages import Task
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.contents import task_tensors
from fedopt.transport.stream import SERVICE, Payload
from fedopt_client.api import join


@dataclass
class Recording:
    frames: list = field(default_factory=list)
    error: str = ""  # the client's own, which stays at the site

    @property
    def bytes(self):
        return b"".join(self.frames)

    @property
    def messages(self):
        return [pb.Up.FromString(frame) for frame in self.frames]

    @property
    def kinds(self):
        return [message.WhichOneof("kind") for message in self.messages]

    @property
    def refusal(self):
        return "".join(message.refusal.reason for message in self.messages)


def record(script, **client):
    """`script` is a generator that yields frames to send, and None to be given the client's next message."""
    recording = Recording()

    def handle(frames, _):
        def receive():
            recording.frames.append(next(frames))
            return pb.Up.FromString(recording.frames[-1])

        steps, answer = script(), None
        with suppress(StopIteration, grpc.RpcError):
            receive()
            while True:
                if (frame := steps.send(answer)) is None:
                    if (answer := receive()).HasField("refusal"):
                        return
                else:
                    answer = None
                    yield frame.SerializeToString() if isinstance(frame, pb.Down) else frame
        yield pb.Down(finish=pb.Finish(run="1")).SerializeToString()
        with suppress(grpc.RpcError):
            recording.frames.extend(frames)

    with ThreadPoolExecutor(1) as thread:
        methods = {"Join": grpc.stream_stream_rpc_method_handler(handle)}
        server = grpc.server(thread, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        try:
            join(f"127.0.0.1:{port}", "north", insecure=True, new_study=True, patience=5, **client)
        except FedoptError as error:
            recording.error = str(error)
        finally:
            server.stop(1).wait()
    return recording


def welcome(settings, kind="train", request=None, tensors=None, **more):
    text = json.dumps({"model": "linear", "algorithm": "fedavg", **settings})
    offer = pb.Welcome(run="1", kind=kind, settings=text, request=json.dumps(request or {}), **more)
    return Payload(tensors or {}).frames(pb.Down(welcome=offer))


def tasks(ready, kinds=("train", "evaluate", "validate", "train-loss", "count")):
    """One of each kind, on a linear model's weights."""
    shapes = [
        json.loads(words[words.index("[") : words.index("]") + 1])
        for words in json.loads(ready.signature).values()
    ]
    parameters = torch.linspace(-1, 1, sum(torch.Size(shape).numel() for shape in shapes))
    weights = Weights(parameters, torch.zeros(0), torch.zeros(0, dtype=torch.int64))
    for ticket, kind in enumerate(kinds, 1):
        header = pb.Task(ticket=ticket, round=1, kind=kind)
        yield from Payload(task_tensors(Task(1, weights))).frames(pb.Down(task=header))
        yield None
