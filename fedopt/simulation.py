"""A whole federation in one call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from fedopt.config.files import read_file
from fedopt.config.resolve import resolve
from fedopt.config.schema import Config
from fedopt.data.federation import Federation, federate
from fedopt.engine.rounds import Engine
from fedopt.errors import SettingsError
from fedopt.problem import prepare
from fedopt.runs.folder import RunFolder
from fedopt.runs.session import Result, Session
from fedopt.trackers.base import Callback


def simulate(
    config: str | os.PathLike[str] | None = None,
    *,
    clients: Any = None,
    test: Any = None,
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    **settings: Any,
) -> Result:
    """Train a model over simulated clients. Other keywords are the keys of a config file.

    Args:
        config: a YAML file, whose top-level keys the keywords replace.
        clients: each client's data, as `(inputs, targets)` or a torch Dataset, in place of `data=`.
        test: test data in the same form.
        out: the run folder. Without it nothing is written.
        resume: carry on with the run in `out`, or start it if there is none.
        callbacks: functions that get each round's row of the history.
        progress: show the start-up summary and a progress bar on standard error.
    """
    if config is not None:
        settings = {**read_file(Path(config)), **settings}
    if clients is not None:
        if config is None and "data" in settings:
            raise SettingsError("data: give `clients` or `data`, not both")
        settings["data"] = {"name": "python", "clients": clients, "test": test}
    elif test is not None:
        raise SettingsError("test: it goes with `clients`; a named data set brings its own test data")
    if resume and out is None:
        raise SettingsError("resume: name the run's folder with `out`")
    return run(resolve(settings), None if out is None else Path(out), resume, callbacks, progress)


def run(
    config: Config,
    out: Path | None = None,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    progress: bool = False,
    federation: Federation | None = None,
) -> Result:
    """Simulate a resolved config. Runs with the same data, partition and seed can share a `federation`."""
    with ExitStack() as stack:
        folder = None if out is None else stack.enter_context(closing(RunFolder(out, resume)))
        federation = federation or federate(config.data, config.partition, config.seed)
        server = config.server.model_copy(
            update={"clients_per_round": config.server.cohort_size(len(federation.train))}
        )
        config = config.model_copy(update={"partition": federation.partition, "server": server})
        problem = prepare(config, federation.description, federation.train.examples)
        federation = federation.to(problem.device, problem.input_dtype)
        executor = stack.enter_context(closing(config.executor.open(problem, federation)))
        engine = Engine(problem, executor, federation.test, federation.validation)
        return Session(engine, folder, {"examples": len(federation.train.order)}).run(callbacks, progress)
