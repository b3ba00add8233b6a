"""What DP-SGD at the sites cannot be combined with."""

from __future__ import annotations

from typing import Any

from fedopt.core.errors import SettingsError
from fedopt.data.population import Population
from fedopt.engine.sampler import Cyclic, Uniform
from fedopt.optim.step_sizes import AdGD
from fedopt.privacy.dp_sgd.sections import Sections
from fedopt.privacy.terms import PrivacyTerms

UNCOVERED_HOOKS = (
    "client_start",
    "client_train",
    "client_finish",
    "client_targets",
    "client_model",
    "client_weights",
)


def check_run(privacy: PrivacyTerms, config: Any) -> None:
    check_site(config)
    if privacy.secret and privacy.diagnostics:
        raise SettingsError("privacy.diagnostics: those figures get no noise, so set privacy.secret=false")
    if privacy.clip_quantile is not None:
        raise SettingsError("privacy.clip_quantile: it is for privacy.unit=client")
    if type(config.server.sampler) not in (Uniform, Cyclic):
        raise SettingsError(
            "server.sampler: privacy plans for the rounds that each site will take part in, and hides the "
            "sites' sizes and losses. Use uniform or cyclic."
        )
    if privacy.shared_noise and (reason := Sections.of(config).why_not_shared):
        raise SettingsError(f"privacy.shared_noise: the noise cannot be shared, because {reason}")
    for key, wanted in {"data.validation": config.data.validation, "finetune": config.finetune}.items():
        if wanted and not privacy.diagnostics:
            raise SettingsError(
                f"{key}: privacy does not cover its figures, which come from the training examples. "
                "Remove it, or set privacy.diagnostics=true for a study."
            )


def check_site(config: Any, strict: bool = False) -> None:
    """What a site checks for itself too. `strict`: its policy has a budget."""
    algorithm, client = config.algorithm, config.client
    for hook in filter(algorithm.hook, UNCOVERED_HOOKS):
        raise SettingsError(
            "algorithm: privacy for each example covers the gradients of a loss, "
            f"and not {algorithm.name}'s `{hook}`"
        )
    refused = {
        "client.svrg": (client.svrg, "its full gradients would have no noise"),
        "client.precision": (client.precision, "rounding could carry a gradient past its bound"),
        "server.aggregator": (
            client.reports_accuracy,
            "it weighs by the training accuracy, which stays hidden",
        ),
        "client.optimizer": (
            algorithm.takes_steps and (client.optimizer.needs_loss or isinstance(client.optimizer, AdGD)),
            f"{client.optimizer.name} reads the loss or a second gradient, which would have no noise",
        ),
    }
    for key, (wanted, reason) in refused.items():
        if wanted:
            raise SettingsError(f"{key}: it does not combine with privacy for each example, because {reason}")
    if strict and (
        config.data.holdout == "by-position" or getattr(config.data, "split_seed", None) is not None
    ):
        raise SettingsError(
            "data: this site's privacy budget does not allow holding examples out by position (split_seed, "
            "holdout), since one more example would move the others"
        )


def check_examples(privacy: PrivacyTerms, train: Population) -> None:
    if privacy.unit == "group" and train.people is None:
        raise SettingsError(
            "privacy.unit: `group` protects each person, and the data names none. Name the column with "
            "data.group and keep data.holdout at by-identity, or use privacy.unit=example."
        )
    if train.examples.sampled:
        raise SettingsError(
            "data: privacy draws each batch itself, so a DataLoader's sampler cannot. Remove it."
        )
    if train.examples.opaque:
        raise SettingsError(
            "data: privacy for each example needs batches of tensors with a row for each example"
        )


def check_deployed(privacy: PrivacyTerms) -> None:
    if privacy.diagnostics or not privacy.secret:
        key = "diagnostics" if privacy.diagnostics else "secret"
        raise SettingsError(f"privacy.{key}: it is for simulations. Real sites always add secret noise.")
