import numpy as np
import pytest
from hypothesis import strategies as st
from pydantic import TypeAdapter

from fedopt.data.examples import Sample
from fedopt.metrics.base import MetricList
from fedopt.metrics.metric_set import MetricSet
from fedopt.metrics.sums import ClientSums, merge

SIZES = st.lists(st.integers(1, 30), min_size=1, max_size=4)
read = TypeAdapter(MetricList).validate_python


def metric_set(loss, named=()):
    return MetricSet(loss, read(named))


def each_client(metrics, outputs, targets, sizes):
    clients = zip(outputs.split(sizes), targets.split(sizes), strict=True)
    return [metrics.sums(own, Sample(None, y), len(y)) for own, y in clients]


def pooled(loss, named, outputs, targets, sizes):
    """The figures of clients that each send their sums. All of them at once must give the same."""
    metrics = metric_set(loss, named)
    sent = each_client(metrics, outputs, targets, sizes)
    for sums in sent:
        metrics.check(sums)
    figures = metrics.summarize(merge(sent))
    together = metrics.sums_by_client(outputs, Sample(None, targets), np.array(sizes))
    assert metrics.summarize(together.total()) == pytest.approx(figures)
    by_client, joined = (metrics.summarize_clients(own) for own in (together, ClientSums.of(sent)))
    assert by_client.keys() == joined.keys()
    for name, values in by_client.items():
        np.testing.assert_allclose(values, joined[name], rtol=1e-6, atol=1e-12)
    return figures
