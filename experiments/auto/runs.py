"""The study's tasks and methods, and single runs of them, each kept on disk so that none is repeated."""

import hashlib
import json
import statistics
import time
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import yaml

from fedopt.algorithms.auto import Auto
from fedopt.config.resolve import resolve
from fedopt.core.errors import RunError
from fedopt.data.federation import federate
from fedopt.runs.simulation import run

HERE = Path(__file__).parent
BASELINES = {"fedavg": 1, "fedavgm": 0.3, "fedadam": 0.03, "fedyogi": 0.03}  # with their first server rate
TUNED, UNTUNED = "auto, tuned", "auto"
TUNING_SEED, SEEDS = 0, (1, 2, 3)
TIMED_ROUNDS = 20


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    settings: dict
    store: Path
    rate: float
    held_out: bool
    convex: bool

    def config(self, method, rates=()):
        """`rates` are the client's, then the server's."""
        settings = {**self.settings, "algorithm": method.partition(",")[0], "server": {}}
        for side, lr in zip(("client", "server"), rates, strict=False):
            settings[side] = {"optimizer": {"lr": lr}}
        # Every method is judged by the same running average of its models: the one that `auto` brings.
        if method in BASELINES:
            settings["server"]["averaging"] = True
        return settings

    def validate(self, method, rates):
        """The last model's validation accuracy, with its loss to break ties. No test data is touched."""
        settings = {**self.config(method, rates), "seed": TUNING_SEED, "evaluate_every": 0}
        last = self._history(settings, test=None, local_test=None)[-1]
        if "validation_loss" not in last:
            return (0, -float("inf"))
        return last["validation_accuracy"], -last["validation_loss"]

    def curve(self, method, rates, seed):
        """Test accuracy after each round. It is shorter than the run if that diverged."""
        history = self._history({**self.config(method, rates), "seed": seed}, validation=None)
        return [row["test_accuracy"] for row in history if "test_accuracy" in row]

    def seconds_a_round(self, method, rates):
        """One core's time, without evaluation or start-up."""
        settings = {**self.config(method, rates), "seed": TUNING_SEED, "rounds": TIMED_ROUNDS + 2}
        history = self._history(settings, validation=None, test=None, local_test=None)
        return (history[-1]["cpu"] - history[1]["cpu"]) / TIMED_ROUNDS

    def examples_a_round(self):
        """How many per-example gradients a round takes, on average."""
        trains = [self.federation(seed).train for seed in SEEDS]
        return statistics.mean(len(train.order) * min(1, 10 / len(train)) for train in trains)

    @cache  # noqa: B019
    def federation(self, seed):
        config = resolve(self.settings)
        return federate(config.data, config.partition, seed)

    def _history(self, settings, **left_out):
        recipe = Auto().preset(settings) if settings["algorithm"] == "auto" else None
        key = json.dumps([settings, recipe], sort_keys=True).encode()
        path = self.store / f"{hashlib.sha256(key).hexdigest()[:16]}.json"
        if not path.exists():
            federation, history = replace(self.federation(settings["seed"]), **left_out), []
            callbacks = [lambda row: history.append({**row, "cpu": time.process_time()})]
            try:
                run(resolve(settings), callbacks=callbacks, federation=federation)
            except RunError as error:
                history.append({"failed": str(error)})
            path.with_suffix(".partial").write_text(json.dumps(history))
            path.with_suffix(".partial").replace(path)
        return json.loads(path.read_text())


def read_tasks(store, paths):
    """`paths` gives the file or folder of each kind of data that needs one."""
    store.mkdir(parents=True, exist_ok=True)
    tasks = []
    for name, settings in yaml.safe_load((HERE / "tasks.yaml").read_text()).items():
        if "config" in settings:
            base = yaml.safe_load((HERE / settings.pop("config")).read_text())
            settings = {**base, **settings, "data": {**base["data"], **settings["data"]}}
        if settings["data"]["name"] in paths:
            settings["data"]["path"] = str(paths[settings["data"]["name"]])
        facts = [settings.pop(key, False) for key in ("rate", "held_out", "convex")]
        tasks.append(Task(name, {**settings, "device": "cpu"}, store, *facts))
    return tasks
