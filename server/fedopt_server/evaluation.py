"""`fedopt evaluate` over sites: each scores the model on its own rows, and sends only sums."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

import torch

from fedopt.analysis.evaluating import personalised, scoring_config, summarize, write_report
from fedopt.config.schema import Config
from fedopt.core.errors import RunError, SettingsError
from fedopt.core.messages import Tensors
from fedopt.core.run_files import CLIENTS, read_rows
from fedopt.core.validation import validate
from fedopt.data.sites import SiteSource
from fedopt.engine.extension import Extension
from fedopt.losses.standard import default_loss
from fedopt.metrics.metric_set import MetricSet
from fedopt.runs.saved import SavedModel
from fedopt.transport.addresses import listed
from fedopt.transport.credentials import Credentials
from fedopt.transport.queries import Query, QueryAnswer
from fedopt_server.queries import ask_sites
from fedopt_server.registry import FILE, ClientRegistry

OWN_MODELS = ("rounds", "algorithm", "personal", "finetune", "client")  # decide a client's own model


def evaluate_at_sites(
    saved: SavedModel,
    settings: Mapping[str, Any],
    all_rows: Collection[str],
    listen: str,
    credentials: Credentials | None,
    out: Path,
) -> dict[str, Any]:
    """The result, as `fedopt.evaluate` gives it.

    Args:
        saved: the model.
        settings: `metrics`, and the `deployment` and `server` sections of this study.
        all_rows: sites that have not trained, and score all their rows.
        listen: HOST:PORT.
        credentials: the server's. Without them it speaks plaintext, and admits anyone.
        out: gets the report and the audit log.
    """
    deployed = saved.folder is not None and (saved.folder / FILE).exists()
    registry = ClientRegistry.read(saved.folder) if saved.folder and deployed else None
    if trained := sorted(set(all_rows) & _trained(saved, registry)):
        raise SettingsError(
            f"--all-rows: {listed(trained)} trained the model, so only held-out rows can test it"
        )
    notes: list[str] = []
    config, description = _config(saved, settings, deployed, notes), saved.description
    loss = (config.loss or default_loss(description)).bind(description, torch.device("cpu"))
    metrics = MetricSet(loss, config.metrics)
    metrics.check_sites()
    request = {
        "description": description.dump(),
        "class_counts": description.class_counts
        if getattr(loss, "class_weights", None) == "balanced"
        else (),
        "study": registry and registry.run,
        "numbers": registry.numbers if registry else {},
        "all_rows": list(all_rows),
    }
    replies = ask_sites(config, Query("evaluate", request, saved.tensors), listen, credentials, out)
    checked = {site: _sums(reply, metrics) for site, reply in sorted(replies.items())}
    missing = {site: own for site, own in checked.items() if isinstance(own, str)}
    if not (sums := {site: own for site, own in checked.items() if not isinstance(own, str)}):
        raise RunError(f"no site gave figures. {'; '.join(map(': '.join, missing.items())):.2000}")
    if absent := sorted(set(all_rows) - checked.keys()):
        notes.append(f"--all-rows names {listed(absent)}, which took no part.")
    result = summarize(metrics, sums, missing, notes)
    whole = f", and all rows of {listed(sorted(all_rows))}" if all_rows else ""
    write_report(result, out, saved.origin, f"each site's test rows{whole}")
    return result


def _config(saved: SavedModel, given: Mapping[str, Any], deployed: bool, notes: list[str]) -> Config:
    """As little of the run's settings as sites need, so that a new one needs no plugin for its training."""
    stored, settings = saved.settings, {key: own for key, own in given.items() if key != "metrics"}
    extensions = validate(Config, {key: stored[key] for key in _extension_keys() if stored.get(key)})
    protecting = {
        key: own for key, own in extensions if isinstance(own, Extension) and own.protects_evaluation
    }
    if extensions.hides_clients and not protecting:
        notes.append("These figures have no noise. The run's epsilon does not cover them.")
    if protecting:
        notes.append(
            "Sites add noise to these figures, as in the run, and the intervals do not allow for it. "
            "They are a further release, beyond the run's epsilon."
        )
    if personalised(saved) or protecting:
        settings |= {key: stored[key] for key in OWN_MODELS if key in stored} | protecting
    if personalised(saved):
        kept = (
            "its own layers and any fine-tuning" if deployed else "any fine-tuning, but no layers of its own"
        )
        notes.append(f"Each site that trained is scored with {kept}.")
    config = scoring_config(saved, given.get("metrics"), notes, partition=stored.get("partition"), **settings)
    pooled = config.partition is not None and not config.partition.keeps_clients
    if isinstance(config.data, SiteSource) and pooled and not deployed:  # sites bring their own rows now
        config = config.model_copy(update={"partition": None})
    if config.data.holdout == "by-position":
        notes.append("The run held out rows by position. If a site's file has changed, it trained on some.")
    return config


def _extension_keys() -> list[str]:
    kinds = {key: get_args(field.annotation) for key, field in Config.model_fields.items()}
    return [key for key in kinds if any(isinstance(k, type) and issubclass(k, Extension) for k in kinds[key])]


def _trained(saved: SavedModel, registry: ClientRegistry | None) -> set[str]:
    names = set(registry.numbers if registry else ())
    if saved.folder is not None:
        with suppress(OSError):
            counted = {name for row in read_rows(saved.folder / CLIENTS) for name in row.get("clients", ())}
            return set(map(str, counted)) or names  # a run that hides its clients lists none
    return names


def _sums(reply: QueryAnswer | str, metrics: MetricSet) -> Tensors | str:
    """A site's sums, or why it has none."""
    if isinstance(reply, str):
        return reply
    if not reply.tensors:
        return "it holds out no test rows, or too few people to report on"
    try:
        metrics.check(reply.tensors)
    except ValueError as error:
        return str(error)
    return reply.tensors
