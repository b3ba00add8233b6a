"""One HTML page that needs no other file, with its figures and tables also as files."""

from __future__ import annotations

import base64
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jinja2

from fedopt.config.files import dump
from fedopt.core.errors import InputError, SettingsError, suggest
from fedopt.core.files import write_bytes
from fedopt.core.text import without_controls
from fedopt.core.validation import validate
from fedopt.report import clients, curves, sources, style, tables
from fedopt.report.view import MOST_PAGES, MOST_PANELS, View
from fedopt.sweeps.study import Scoring

FORMATS = ("pdf", "png", "svg")
SIGNATURE = '<meta name="generator" content="fedopt report">'
_CHARTS = {
    "Results": [curves.score_charts],
    "Learning curves": [curves.curve_charts],
    "Clients": [clients.partition_charts, clients.spread_charts, clients.weight_charts],
}


def write_report(
    *folders: str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    target: float | None = None,
    metric: str | None = None,
    score: str | int | None = None,
    formats: Sequence[str] = FORMATS,
) -> Path:
    """Report on runs and studies, and return the page's path.

    Args:
        folders: runs, studies, or folders of them.
        out: the page. Default: report.html in the one folder, or here if there are several.
            Figures and tables go into a folder beside it, of the same name without `.html`.
        target, metric, score: as in a study file. They replace a study's own.
        formats: of the figures' files.
    """
    paths = [Path(folder).expanduser() for folder in folders]
    if not paths:
        raise SettingsError("name at least one folder of a run or a study")
    if unknown := set(formats) - set(FORMATS):
        raise SettingsError(f"unknown format '{min(unknown)}'. {suggest(min(unknown), FORMATS)}")
    given = {key: value for key, value in (("metric", metric), ("score", score)) if value is not None}
    checked = validate(Scoring, given)
    views = list(map(View, sources.gather(paths, {key: getattr(checked, key) for key in given}, target)))
    page = _page_path(Path(out).expanduser() if out else paths[0] if len(paths) == 1 else Path())
    files: dict[str, bytes] = {}
    with style.styled():
        prefixes = [f"{number}-" if len(views) > 1 else "" for number in range(1, len(views) + 1)]
        sections = [
            _section(view, prefix, formats, files) for view, prefix in zip(views, prefixes, strict=True)
        ]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    html = templates.get_template("page.html").render(sections=sections)
    contents = {page.with_suffix("") / name: content for name, content in files.items()}
    for path, content in {**contents, page: without_controls(html).encode()}.items():
        write_bytes(path, content)
    return page


def _page_path(out: Path) -> Path:
    page = out if out.suffix in (".html", ".htm") else out / "report.html"
    if file := next((path for path in (page.with_suffix(""), *page.parents) if path.is_file()), None):
        raise InputError(f"{file} is a file, and the report needs a folder there; choose another --out")
    if page.exists() and SIGNATURE.encode() not in page.read_bytes():
        raise InputError(f"{page} exists and is not a report of fedopt's; choose another --out")
    return page


def _section(view: View, prefix: str, formats: Sequence[str], files: dict[str, bytes]) -> dict[str, Any]:
    def charts(heading: str) -> Iterator[dict[str, Any]]:
        for chart in (chart for draw in _CHARTS.get(heading, []) for chart in draw(view)):
            images = style.render(chart.figure, dict.fromkeys(["svg", *formats]))
            files.update({f"{prefix}{chart.name}.{kind}": images[kind] for kind in formats})
            width = round(100 * chart.figure.get_figwidth() / style.PAGE_INCHES)
            svg = base64.b64encode(images["svg"]).decode()
            yield {"name": prefix + chart.name, "caption": chart.caption, "svg": svg, "width": width}

    listed = {"Results": list(tables.headline_tables(view)), "Details": list(tables.detail_tables(view))}
    for table in (table for own in listed.values() for table in own):
        for kind, text in (("md", table.markdown()), ("tex", table.latex())):
            files[f"{prefix}{table.name}.{kind}"] = text.encode(errors="replace")
    settings = [own for trials in view.results.cells() if (own := sources.settings_of(trials[0].folder))]
    common = sources.common_settings(settings) if settings else {}
    if len({trial.seed for trial in view.trials}) > 1:
        common.pop("seed", None)
    return {
        "title": view.results.title,
        "facts": _facts(view, common),
        "parts": [
            {"heading": heading, "tables": listed.get(heading, []), "charts": list(charts(heading))}
            for heading in (*_CHARTS, "Details")
        ],
        "settings": dump(common),
    }


def _facts(view: View, common: dict[str, Any]) -> dict[str, object]:
    trials = view.results.trials
    statuses = Counter(trial.outcome.status for trial in trials if trial.outcome.status != "done")
    drawn = MOST_PAGES * MOST_PANELS
    facts = {
        **{
            key.capitalize(): common.get(key, {}).get("name")
            for key in ("data", "partition", "model", "algorithm")
        },
        "Clients": common.get("partition", {}).get("clients"),
        "A round": common.get("server", {}).get("clients_per_round"),
        "Rounds": common.get("rounds"),
        "Runs": len(trials) if len(trials) > 1 else None,
        **{status.capitalize(): count for status, count in statuses.items()},
        "Drawn": f"the first {drawn} conditions" if len(view.conditions) > drawn else None,
    }
    return {name: value for name, value in facts.items() if value is not None}
