"""A client that sends whatever a test likes. It uses plain protobuf, and none of fedopt's framing."""

import json
import queue

import grpc
import numpy as np

from fedopt.transport import federation_pb2 as pb
from fedopt.transport.stream import PROTOCOL

SIGNATURE = {"1.weight": "a parameter [10, 64] float32", "1.bias": "a parameter [10] float32"}
SIZE = 650


class Puppet:
    def __init__(self, address, credentials=None):
        options = [("grpc.use_local_subchannel_pool", 1)]
        self._channel = (
            grpc.secure_channel(address, credentials, options)
            if credentials
            else grpc.insecure_channel(address, options)
        )
        self._outbox = queue.Queue()
        join = self._channel.stream_stream("/fedopt.v1.Federation/Join", None, pb.Down.FromString)
        self._call = join(iter(self._outbox.get, None), timeout=60)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._outbox.put(None)
        self._channel.close()

    def send(self, *messages):
        """None ends the stream."""
        for message in messages:
            self._outbox.put(message.SerializeToString() if isinstance(message, pb.Up) else message)

    def receive(self, kind):
        while not (message := next(self._call)).HasField(kind):
            pass
        return getattr(message, kind)

    def join(self, partition):
        self.send(pb.Up(hello=pb.Hello(protocol=PROTOCOL, name=f"c{partition}", partition=partition)))
        self.send(pb.Up(summary=pb.Summary()))
        self.receive("plan")
        self.send(pb.Up(ready=pb.Ready(signature=json.dumps(SIGNATURE))))

    def ending(self):
        """The status with which the server ends the call."""
        try:
            list(self._call)
        except grpc.RpcError as error:
            return error.code(), error.details()
        return grpc.StatusCode.OK, ""


def update(ticket, value=0.0, size=SIZE):
    """A well-formed update of the linear model on digits."""
    arrays = {
        "examples": np.array([100], np.int64),
        "stats/loss": np.ones(1, np.float32),
        "upload/delta": np.full((1, size), value, np.float32),
        "upload/buffers": np.zeros((1, 0), np.float32),
        "upload/counters": np.zeros((1, 0), np.int64),
    }
    return pb.Up(
        result=pb.Result(ticket=ticket),
        tensors=[pb.Tensor(name=name, dtype=a.dtype.name, shape=a.shape) for name, a in arrays.items()],
        data=b"".join(array.tobytes() + bytes(-array.nbytes % 64) for array in arrays.values()),
    )
