"""From the sites' summaries, and what the settings declare, to one schema."""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from fedopt.data.description import Description
from fedopt.data.sources.table.schema import (
    MOST_CATEGORIES,
    MOST_GUESSED_CLASSES,
    ColumnSummary,
    Feature,
    Label,
    Scale,
    Schema,
    SiteSummary,
    first_problem,
    pooled_scale,
)
from fedopt.data.sources.table.settings import TableSettings
from fedopt.data.sources.table.words import in_order, listed, name_key, tidy, value_key
from fedopt.errors import InputError, SettingsError, suggest

_YES_OR_NO = ({"yes", "no"}, {"true", "false"}, {"y", "n"})

log = logging.getLogger(__name__)


def checked(settings: TableSettings, site: str, given: Any) -> SiteSummary:
    try:
        summary = SiteSummary.model_validate(given)
    except ValidationError as error:
        raise InputError(f"site {site!r} sent a malformed summary: {first_problem(error)}") from None
    keys, columns = set(map(name_key, summary.columns)), [summary.label, *summary.columns.values()]
    texts = [*summary.columns, *(value for column in columns for value in column.categories)]
    faults = {
        "a column is there twice": len(keys) < len(summary.columns),
        "a name is blank or holds control characters": any(not text or text != tidy(text) for text in texts),
        "it lists a column that is no feature": keys
        & {*settings.ignored, *map(name_key, settings.roles.values())},
        "a column of text has a mean": any(column.moments and column.kind != "number" for column in columns),
        "its class counts do not match its classes": len(summary.label.counts)
        not in (0, len(summary.label.categories)),
        "its mean weight is negative": summary.weight and summary.weight.mean < 0,
    }
    for fault, present in faults.items():
        if present:
            raise InputError(f"site {site!r} sent a malformed summary: {fault}")
    if absent := set(settings.declarations) - keys:
        raise InputError(f"site {site!r} has no column {min(absent)!r}")
    return summary


def agree(settings: TableSettings, summaries: Mapping[str, SiteSummary]) -> Description:
    """With no summaries, the description that the settings declare."""
    sites = dict(sorted(summaries.items()))
    features = [
        feature
        for name, columns in _aligned(settings, sites).items()
        if (feature := _feature(settings, name, columns)) is not None
    ]
    if not features:
        raise InputError(
            f"no column is left to learn from. A site describes a column only from {settings.min_count} "
            "rows or more; for smaller sites, declare the columns under data.features"
        )
    label, classes = _label(settings, sites)
    weights = [summary.weight for summary in sites.values() if summary.weight]
    mean_weight = pooled_scale(weights).mean if weights else 1
    if not mean_weight > 0:
        raise InputError(f"the weights in the column {settings.weight!r} are all 0")
    return Schema(features=tuple(features), label=label, mean_weight=mean_weight).describe(classes)


def _aligned(
    settings: TableSettings, sites: Mapping[str, SiteSummary]
) -> dict[str, dict[str, ColumnSummary]]:
    """Each feature's summaries by site, in the order of `features` or of their names."""
    by_key: dict[str, dict[str, ColumnSummary]] = {}
    names: dict[str, str] = {}
    for site, summary in sites.items():
        for name, column in summary.columns.items():
            by_key.setdefault(key := name_key(name), {})[site] = column
            names.setdefault(key, name)
    if settings.features is not None:
        return {name: by_key.get(name_key(name), {}) for name in settings.features}
    ignored = {name_key(name) for summary in sites.values() for name in summary.ignored}
    for name in settings.ignore:
        if name_key(name) not in ignored:
            hint = suggest(name, names.values())
            raise SettingsError(f"data.ignore: no table has a column {name!r}. {hint:.600}")
    # The column that most sites have comes first, so that the odd site is the one named.
    for key, holders in sorted(by_key.items(), key=lambda item: -len(item[1])):
        if lacking := [site for site in sites if site not in holders]:
            raise InputError(
                f"site {listed(lacking)} has no column {names[key]!r}, "
                f"which site {listed(list(holders))} has. Add or rename it, or list it under data.ignore"
            )
    return {names[key]: by_key[key] for key in sorted(by_key)}


def _feature(settings: TableSettings, name: str, columns: Mapping[str, ColumnSummary]) -> Feature | None:
    said = settings.declarations.get(name_key(name))
    if isinstance(said, tuple):
        return Feature(name=name, categories=said)
    if isinstance(said, Scale):
        return Feature(name=name, mean=said.mean, std=said.std, fill=said.mean)
    if _holds_numbers(name, columns):
        if moments := [column.moments for column in columns.values() if column.moments]:
            pooled = pooled_scale(moments)
            return Feature(name=name, fill=pooled.mean, **(pooled.dump() if settings.scale else {}))
    elif categories := _union(name, columns):
        _warn_of_strangers(name, columns)
        return Feature(name=name, categories=categories)
    text = any(column.kind == "text" for column in columns.values())
    log.warning(
        "Leaving out the column %r, which %s. Declare it under data.features%s to use it",
        name,
        "looks like identifiers, dates or free text" if text else "has too few values at every site",
        " or list it under data.categorical" if text and said != "category" else "",
    )
    return None


def _holds_numbers(name: str, columns: Mapping[str, ColumnSummary]) -> bool:
    numeric, worded = (
        [site for site in columns if columns[site].kind == kind] for kind in ("number", "text")
    )
    if numeric and worded:
        values = columns[worded[0]].categories
        raise InputError(
            f"the column {name!r} holds numbers at site {listed(numeric)} but text"
            f"{f', such as {values[0]!r},' if values else ''} at site {listed(worded)}. "
            "Write it the same way at each, or list it under data.categorical or data.ignore"
        )
    return bool(numeric)


def _union(name: str, columns: Mapping[str, ColumnSummary]) -> tuple[str, ...]:
    """Each value once, as most sites spell it."""
    spellings: dict[str, str] = {}
    sites_using = Counter(value for column in columns.values() for value in column.categories)
    for value, _ in sites_using.most_common():
        spellings.setdefault(value_key(value), value)
    if len(spellings) > MOST_CATEGORIES:
        widest = max(columns, key=lambda site: len(columns[site].categories))
        raise InputError(f"the column {name!r} has over {MOST_CATEGORIES:,} values, most at site {widest!r}")
    return tuple(sorted(spellings.values(), key=in_order))


def _warn_of_strangers(name: str, columns: Mapping[str, ColumnSummary]) -> None:
    """`M`/`F` at one site and `male`/`female` at the rest would train, badly."""
    keys = {site: set(map(value_key, column.categories)) for site, column in columns.items()}
    holders = Counter(key for own in keys.values() for key in own)
    for site, own in keys.items():
        if 1 < len(own) < len(holders) and all(holders[key] == 1 for key in own):
            values = listed(list(columns[site].categories))
            log.warning("In the column %r, site %r shares no value with another site: %s", name, site, values)
            return


def _label(settings: TableSettings, sites: Mapping[str, SiteSummary]) -> tuple[Label, tuple[str, ...]]:
    name, task = settings.label, settings.wanted_task
    labels = {site: summary.label for site, summary in sites.items()}
    numeric = _holds_numbers(name, labels)
    classes = tuple(settings.classes or _union(name, labels))
    if task == "auto" and numeric:
        discrete = (
            all(label.discrete for label in labels.values()) and 0 < len(classes) <= MOST_GUESSED_CLASSES
        )
        task = "classification" if discrete else "regression"
        if not (discrete and len(classes) <= 2):
            log.warning("Taking the numbers in %r for %s. Set data.task to say otherwise", name, task)
    if task == "regression":
        moments = [label.moments for label in labels.values() if label.moments]
        if not (moments or settings.label_scale):
            raise InputError(f"no site has {settings.min_count} values of {name!r}. Declare data.label_scale")
        return Label(name=name, **(settings.label_scale or pooled_scale(moments)).dump()), ()
    if not settings.classes:
        _check_classes(name, classes, labels)
    if not (settings.share_class_counts and labels):
        return Label(name=name), classes
    counts: Counter[str] = Counter()
    for label in labels.values():
        counts.update(dict(zip(map(value_key, label.categories), label.counts, strict=False)))
    return Label(name=name, counts=tuple(counts[value_key(each)] for each in classes)), classes


def _check_classes(name: str, classes: Iterable[str], labels: Mapping[str, ColumnSummary]) -> None:
    keys = set(map(value_key, classes))
    if len(keys) < 2:
        found = f"only the class {listed(list(classes))}" if keys else "no class that several rows share"
        raise InputError(f"the label {name!r} has {found}. Check data.label, or list data.classes")
    if sum(pair <= keys for pair in _YES_OR_NO) > 1:
        raise InputError(
            f"the label {name!r} says yes and no in several ways: {listed(list(classes))}. "
            "Join them, as in data.classes: {no: [no, false], yes: [yes, true]}"
        )
    _warn_of_strangers(name, labels)
