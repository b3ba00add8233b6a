"""Close a server amid calls, many times, since a race there is rare: python -m tests.deployment.closings"""

from contextlib import ExitStack, closing

from fedopt.config.resolve import resolve
from fedopt.transport import federation_pb2 as pb
from fedopt.transport.stream import PROTOCOL
from fedopt_server.connections import Connections
from fedopt_server.network import GrpcServer
from fedopt_server.registry import ClientRegistry
from tests.deployment.puppet import Puppet


def greeting(name, protocol=PROTOCOL):
    return pb.Up(hello=pb.Hello(protocol=protocol, name=name, partition=0))


def close_amid_calls(config):
    network = GrpcServer(connections := Connections(config, ClientRegistry(), None), "127.0.0.1:0", None)
    network.run(connections.accept())
    with ExitStack() as puppets, closing(network):
        _silent, refused, *waiting = (puppets.enter_context(Puppet(network.address)) for _ in range(8))
        for number, puppet in enumerate(waiting):
            puppet.send(greeting(f"c{number}"))
        for puppet in waiting:
            puppet.receive("welcome")
        refused.send(greeting("old", protocol=0))


if __name__ == "__main__":
    config = resolve({})
    for _ in range(150):
        close_amid_calls(config)
