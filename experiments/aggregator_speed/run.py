"""Times the robust rules beside Flower's, from a round's replies to their aggregate.

python experiments/aggregator_speed/run.py [CLIENTS] [PARAMETERS]

Flower has each rule twice: as a strategy of its Message API, and as a function of its older one. The faster
of the two is the one to beat. Every result is compared with Flower's before its time counts.
"""

import argparse
import logging
import time
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import torch
from flwr.app import ArrayRecord, MetricRecord, RecordDict
from flwr.server.strategy import aggregate as older
from flwr.serverapp import strategy

from fedopt.config.builder import build
from fedopt.config.resolve import resolve
from fedopt.core.messages import Updates
from fedopt.core.threads import Workers
from fedopt.data.description import Description

REPEATS = 3
SLOW = 2  # seconds; what takes longer is timed once


def best_time(run, make_input=lambda: None):
    times = []
    while len(times) < REPEATS and sum(times) < SLOW:
        given, started = make_input(), time.perf_counter()
        result = run(given)
        times.append(time.perf_counter() - started)
    return min(times), result


def ours(rule, rows, **settings):
    experiment = build(resolve({"server": {"aggregator": rule}, **settings}), Description(input_shape=(1,)))
    problem, aggregator = experiment.problem, experiment.server.settings.aggregator
    one, loss = torch.ones(1, dtype=torch.int64), {"loss": torch.zeros(1)}
    replies = [Updates(1, [i], one, {"delta": row}, loss) for i, row in enumerate(rows.split(1))]

    def run(_):
        aggregation = aggregator.start(problem, range(len(rows)), workers.map)
        for reply in replies:
            aggregation.add(reply)
        return aggregation.finish().tensors["delta"].numpy()

    with closing(Workers(problem.device, len(rows))) as workers:
        return best_time(run)


def message_api(rule, rows):
    def replies():
        # A Message can be built only inside a Flower runtime; strategies read no more of one than this.
        return [
            SimpleNamespace(
                content=RecordDict(
                    {"arrays": ArrayRecord([row]), "metrics": MetricRecord({"num-examples": 1})}
                ),
                has_error=lambda: False,
            )
            for row in rows
        ]

    seconds, (arrays, _) = best_time(lambda given: rule.aggregate_train(1, given), replies)
    return seconds, arrays.to_numpy_ndarrays()[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clients", type=int, nargs="?", default=100)
    parser.add_argument("parameters", type=int, nargs="?", default=1_000_000)
    arguments = parser.parse_args()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    torch.manual_seed(0)
    rows = torch.randn(arguments.clients, arguments.parameters).mul_(1 + torch.rand(arguments.clients, 1))
    results, faulty = [([row], 1) for row in rows.numpy()], arguments.clients // 5
    rules = [
        ({"name": "median"}, strategy.FedMedian(), lambda _: older.aggregate_median(results)),
        (
            {"name": "trimmed-mean", "trim": 0.2},
            strategy.FedTrimmedAvg(beta=0.2),
            lambda _: older.aggregate_trimmed_avg(results, 0.2),
        ),
        (
            {"name": "krum", "faulty": faulty},
            strategy.Krum(num_malicious_nodes=faulty),
            lambda _: older.aggregate_krum(results, faulty, 0),
        ),
    ]
    print(
        "| Rule | fedopt | fedopt, from disk | Flower strategy | Flower function | Ratio |\n"
        + "|---" * 6
        + "|"
    )
    for rule, newer, function in rules:
        (seconds, result), (from_disk, same) = (
            ours(rule, rows),
            ours(rule, rows, gather_mib=rows.nbytes / 2**22),
        )
        (first, expected), (second, (also,)) = message_api(newer, rows.numpy()), best_time(function)
        for other in (same, expected, also):
            np.testing.assert_allclose(result, other, atol=1e-5)
        times = " | ".join(f"{each:.3f} s" for each in (seconds, from_disk, first, second))
        print(f"| {rule['name']} | {times} | {min(first, second) / seconds:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
