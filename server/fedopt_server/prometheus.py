"""A study's status as a Prometheus endpoint."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from fedopt.core.errors import InputError
from fedopt.transport.addresses import split_address
from fedopt_server.status import State, Status


class _StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status()
        clients, states = status.clients.items(), [client.state for client in status.clients.values()]

        def gauge(name: str, meaning: str, labels: list[str], rows: list) -> GaugeMetricFamily:
            family = GaugeMetricFamily(f"fedopt_{name}", meaning, labels=["study", *labels])
            for *values, value in rows:
                if value is not None:
                    family.add_metric([status.study[:8], *values], value)
            return family

        yield gauge("study", "The study being served.", ["kind", "stage"], [(status.kind, status.stage, 1)])
        yield gauge("round", "The last finished round.", [], [(status.round,)])
        yield gauge("rounds", "The rounds planned.", [], [(status.rounds,)])
        yield gauge("quorum", "The fewest updates that make a round.", [], [(status.quorum,)])
        counts = [(state, states.count(state)) for state in get_args(State)]
        yield gauge("clients", "Clients in each state.", ["state"], counts)
        each = [(name, client.state, 1) for name, client in clients]
        yield gauge("client_state", "Each client's state.", ["client", "state"], each)
        yield gauge("metric", "The latest figures of metrics.jsonl.", ["name"], list(status.metrics.items()))
        ends = [("server", status.expires), *((name, client.expires) for name, client in clients)]
        yield gauge("certificate_expiry_timestamp_seconds", "When a certificate expires.", ["party"], ends)


@contextmanager
def endpoint(listen: str, status: Callable[[], Status]) -> Iterator[str]:
    """Serves /metrics over plain HTTP, and gives the address."""
    host, port = split_address(listen, "--prometheus")
    registry = CollectorRegistry()
    registry.register(_StatusCollector(status))
    try:
        server, thread = start_http_server(port, host, registry)
    except OSError as error:
        raise InputError(
            f"cannot listen on {listen}: {error.strerror}. Choose another --prometheus."
        ) from None
    try:
        yield f"{listen.rpartition(':')[0]}:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
