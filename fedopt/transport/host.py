"""What a server needs before round 1, whatever carries its messages."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

import torch

from fedopt.backends.problem import Problem
from fedopt.config.builder import Experiment, build, load_federation
from fedopt.config.schema import Config
from fedopt.core.errors import SettingsError
from fedopt.core.run_files import CLIENTS, read_rows
from fedopt.data.description import Description
from fedopt.data.examples import Examples, Sample, TensorExamples
from fedopt.data.federation import limit_test
from fedopt.data.partition import Natural
from fedopt.data.sites import Misfit, SiteSource
from fedopt.transport.addresses import listed


@dataclass(frozen=True)
class Hosted:
    experiment: Experiment
    population: int
    test: Examples | None
    validation: Examples | None = None


def site_source(config: Config) -> SiteSource | None:
    """The source, if sites bring their own data. Otherwise clients take shares of one data set."""
    source = config.data
    if not isinstance(source, SiteSource) or (config.partition and not config.partition.keeps_clients):
        return None
    for key in ("validation", "train_examples"):
        if getattr(source, key):
            raise SettingsError(f"data.{key}: it draws from pooled data, and deployed sites keep their own")
    return source


def wants_summaries(config: Config) -> bool:
    source = site_source(config)
    return source is not None and source.declared() is None


def host_partitions(config: Config, admitted: int | None = None) -> Hosted:
    """`admitted` is how many clients may join, if a roster says so."""
    config, federation = load_federation(config)
    population = len(federation.train)
    experiment = build(
        _sized(config, population, admitted), federation.description, federation.train.examples
    )
    held = (_delivered(examples, experiment.problem) for examples in (federation.test, federation.validation))
    return Hosted(experiment, population, *held)


def host_sites(
    config: Config, description: Description, population: int, admitted: int | None = None
) -> Hosted:
    source = site_source(config)
    assert source is not None
    test = limit_test(source.server_test(description), source, config.seed)
    blank = TensorExamples(Sample(torch.zeros(1, *description.input_shape), torch.zeros(1)))
    config = config.model_copy(update={"partition": config.partition or Natural()})
    experiment = build(_sized(config, population, admitted), description, test or blank)
    return Hosted(experiment, population, _delivered(test, experiment.problem))


def absentees(
    config: Config, folder: Path, connected: Collection[str], all_but: Callable[[Collection[str]], list[str]]
) -> str:
    """The last line of a run that lacks some of its clients. Under privacy, who counted is a secret."""
    if config.hides_clients:
        words, absent = "Not connected since the server started", all_but(connected)
    else:
        counted = {name for row in read_rows(folder / CLIENTS) for name in row["clients"]}
        words, absent = "Never counted, so not in the model", all_but(counted)
    return f"{words}: {listed(absent)}" if absent else ""


def failure_for(site: str, error: BaseException) -> str:
    """What a site is told of the server's failure, whose own text can quote any site's data."""
    if not (isinstance(error, Misfit) and error.sites):
        return "see the server's log"
    if site in error.sites:
        return f"this site does not fit the others: {error.public}"
    return f"the data of site {listed(error.sites)} does not fit the others; see the server's log"


def _sized(config: Config, population: int, admitted: int | None) -> Config:
    expected = min(filter(None, (population, admitted, config.deployment.clients)))
    sizes = {
        "clients_per_round": config.server.cohort_size(population),
        "quorum": config.server.deployed_quorum(expected),
    }
    return config.model_copy(update={"server": config.server.model_copy(update=sizes)})


def _delivered(examples: Examples | None, problem: Problem) -> Examples | None:
    return None if examples is None else examples.to(problem.device, problem.input_dtype)
