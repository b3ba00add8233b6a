"""An engine whose clients send whatever a test tells them to."""

import pytest
import torch
from torch import nn

from fedopt.config.builder import build
from fedopt.config.resolve import resolve
from fedopt.core.messages import Updates
from fedopt.data.description import Description
from fedopt.executors.base import Executor


class Vector(nn.Module):
    """Parameters that start at zero, and any buffers."""

    def __init__(self, size, dtype=torch.float64, **buffers):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(size, dtype=dtype))
        for name, value in buffers.items():
            self.register_buffer(name, value)


class Scripted(Executor):
    """`script(round, client)` gives None for silence, or what the client sends as keywords of `_upload`."""

    summary = "scripted"

    def __init__(self, experiment, population, script, simulated, order):
        self.population, self.simulated = population, simulated
        self.experiment, self._script, self._order = experiment, script, order
        self.cohorts, self.accepted = [], []

    def submit(self, task, clients):
        self._round = task.round
        self.cohorts.append(clients.tolist())
        for client in self._order(self.cohorts[-1]):
            if (sent := self._script(self._round, client)) is not None:
                yield self._upload(client, **sent)

    def commit(self, round, accepted):
        self.accepted.append(sorted(accepted))

    def traffic(self):
        return {} if self.simulated else {"bytes_up": 1, "bytes_down": 1}

    def _upload(self, client, examples=1, loss=1.0, accuracy=None, round=None, **given):
        tensors = {
            name: torch.as_tensor(given.get(name, torch.zeros(shape)), dtype=dtype)[None]
            for name, (shape, dtype, _) in self.experiment.server.stages[-1].items()
        }
        stats = {"loss": loss} | ({} if accuracy is None else {"accuracy": accuracy})
        stats = {
            name: torch.tensor([v], dtype=self.experiment.problem.layout.dtype) for name, v in stats.items()
        }
        return Updates(round or self._round, [client], torch.tensor([examples]), tensors, stats)


def scripted_engine(model, population, script, simulated=True, order=list, classes=4, **settings):
    server = {"clients_per_round": population, **settings.pop("server", {})}
    config = resolve({"model": model, "algorithm": "fedavg", "server": server, "device": "cpu", **settings})
    experiment = build(config, Description(classes=tuple(map(str, range(classes)))))
    return experiment.engine(Scripted(experiment, population, script, simulated, order))


def one_round(aggregator, uploads, model=None, server=(), **settings):
    """The engine and its record after a round of `uploads`: deltas, or dicts for `Scripted`."""
    uploads = [each if isinstance(each, dict | None) else {"delta": each} for each in uploads]
    if model is None:
        model = Vector(len(next(filter(None, uploads))["delta"]))
    server = {"aggregator": aggregator, **dict(server)}
    engine = scripted_engine(model, len(uploads), lambda _, i: uploads[i], server=server, **settings)
    return engine, engine.run_round()


def aggregated(aggregator, uploads, **settings):
    """What the aggregator makes of the uploads' deltas."""
    return -one_round(aggregator, uploads, **settings)[0].model.weights.parameters


@pytest.fixture(autouse=True)
def one_thread():
    """All clients then share one stack, and tiny operations do not wait for cores that other tests hold."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
