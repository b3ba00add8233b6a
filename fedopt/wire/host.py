"""What a server needs before round 1, whatever carries its messages."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fedopt.config.schema import Config
from fedopt.data.description import Description
from fedopt.data.examples import Examples, Sample, TensorExamples
from fedopt.data.federation import federate, limit_test
from fedopt.data.partition import Natural
from fedopt.data.sites import SiteSource
from fedopt.errors import SettingsError
from fedopt.problem import Problem, prepare


@dataclass(frozen=True)
class Hosted:
    problem: Problem
    population: int
    test: Examples | None
    validation: Examples | None = None


def site_source(config: Config) -> SiteSource | None:
    """The source, if sites bring their own data. Otherwise clients take shares of one data set."""
    source = config.data
    if not isinstance(source, SiteSource) or not isinstance(config.partition, Natural | None):
        return None
    for key in ("validation", "train_examples"):
        if getattr(source, key):
            raise SettingsError(f"data.{key}: it draws from pooled data, and deployed sites keep their own")
    return source


def wants_summaries(config: Config) -> bool:
    source = site_source(config)
    return source is not None and source.declared() is None


def host_partitions(config: Config) -> Hosted:
    federation = federate(config.data, config.partition, config.seed)
    config, population = config.model_copy(update={"partition": federation.partition}), len(federation.train)
    if config.privacy:
        config.privacy.check_partition(config)
    problem = prepare(_sized(config, population), federation.description, federation.train.examples)
    held = (_delivered(examples, problem) for examples in (federation.test, federation.validation))
    return Hosted(problem, population, *held)


def host_sites(config: Config, description: Description, population: int) -> Hosted:
    source = site_source(config)
    assert source is not None
    test = limit_test(source.server_test(description), source, config.seed)
    blank = TensorExamples(Sample(torch.zeros(1, *description.input_shape), torch.zeros(1)))
    config = config.model_copy(update={"partition": config.partition or Natural()})
    problem = prepare(_sized(config, population), description, test or blank)
    return Hosted(problem, population, _delivered(test, problem))


def _sized(config: Config, population: int) -> Config:
    server = config.server.model_copy(update={"clients_per_round": config.server.cohort_size(population)})
    return config.model_copy(update={"server": server})


def _delivered(examples: Examples | None, problem: Problem) -> Examples | None:
    return None if examples is None else examples.to(problem.device, problem.input_dtype)
